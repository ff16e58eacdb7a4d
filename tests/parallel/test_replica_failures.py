"""Two replicas that stall, die and cannot restart, behind a server whose log has gone."""

import asyncio
import os
import re
import shutil
import signal
import subprocess

import httpx
import pytest
from msgspec.structs import replace

from core.engine.weight_files import stamp_weights
from core.errors import StartupError
from core.loading.source import ModelSource
from tests.parallel.test_recovery import FLAGS, body, streams
from tests.support.processes import CORE, children, wait_for


def by_replica(url, name):
    text = httpx.get(f"{url}/metrics").text
    return [float(n) for n in re.findall(rf'^{name}{{engine="\d",[^}}]*}} (\S+)', text, re.M)]


async def test_requests_move_to_the_healthy_replica_until_none_is_left(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    flags = [*FLAGS, "-dp=2", "--port=0", "--step-timeout=5", "--max-restarts=1"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen([*CORE, "serve", model, *flags], **output)
    try:
        url = next(m[1] for line in process.stdout if (m := re.search(r"at (\S+)/v1,", line)))
        process.stdout.close()  # as when the `cat` of `core serve | cat` dies
        expected, _ = await streams(url)
        assert by_replica(url, "vllm:generation_tokens_total") == [8 * 120] * 2

        async def disturbed(how):
            """Streams, during which the older engine gets a signal."""
            oldest = min(children(process.pid))
            return (await streams(url, lambda: os.kill(oldest, how), stays_ready=True))[0]

        assert await disturbed(signal.SIGSTOP) == expected
        assert sorted(by_replica(url, "core:engine_restarts_total")) == [0, 1]
        wait_for(lambda: by_replica(url, "core:engine_ready") == [1, 1])

        with (model / "model.safetensors").open("r+b") as shard:
            shard.truncate(5000)
        assert await disturbed(signal.SIGKILL) == expected
        wait_for(lambda: len(children(process.pid)) == 1)
        await asyncio.sleep(1.5)  # beyond the pause before another restart, were there to be one
        wait_for(lambda: len(children(process.pid)) == 1)
        assert (await streams(url))[0] == expected
        assert sorted(by_replica(url, "core:engine_ready")) == [0, 1]

        os.kill(*children(process.pid), signal.SIGKILL)
        last = httpx.post(f"{url}/v1/completions", json=body(0), timeout=240)
        assert last.status_code == 503
        assert re.search(r"killed by SIGKILL.*model.safetensors has changed since", last.text)
        assert process.wait(60) == 1
    finally:
        process.kill()
        process.wait()


def test_weights_count_as_changed_by_their_content_or_on_the_same_host_by_their_time(tmp_path):
    (shard := tmp_path / "shard").write_bytes(data := os.urandom(100_000))
    source = ModelSource("m", "A", {}, 8, None, None, [str(shard)])
    (first,) = stamp_weights(source, [])
    assert stamp_weights(source, [first]) == [first]

    os.utime(shard, ns=(0, first.modified_ns + 1))
    stamp_weights(source, [replace(first, host="another")])
    with pytest.raises(StartupError, match="shard has changed"):
        stamp_weights(source, [first])

    shard.write_bytes(data[::-1])
    os.utime(shard, ns=(0, first.modified_ns))  # as `cp -p` would
    with pytest.raises(StartupError, match="shard has changed"):
        stamp_weights(source, [first])
    shard.unlink()
    with pytest.raises(StartupError, match="Cannot read"):
        stamp_weights(source, [first])
