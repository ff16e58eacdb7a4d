"""Real signals, to the ranks of a real server."""

import asyncio
import json
import os
import re
import signal
import sys

import httpx
import pytest

from core import SamplingParams
from core.errors import EngineDeadError, StartupError
from tests.support.oracle import tiny
from tests.support.processes import children, descendants, is_gone, serve, wait_for

FLAGS = ["--skip-tokenizer-init", "--max-num-seqs=16"]


def body(index, **more):
    options = {"temperature": index % 2, "seed": index, "max_tokens": 120, "frequency_penalty": 1}
    return {
        "prompt": [5 + index] * 20,
        "ignore_eos": True,
        "return_token_ids": True,
        **options,
        **more,
    }


async def streams(url, harm=None, stays_ready=False):
    """Sixteen streams' tokens and logprobs, and how many keep-alives came."""
    results, comments = [[] for _ in range(16)], []

    async def read(client, index):
        request = body(index, stream=True, logprobs=0)
        async with client.stream("POST", "/v1/completions", json=request) as reply:
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    (choice,) = json.loads(line[6:])["choices"]
                    results[index] += zip(
                        choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True
                    )
                comments.append(line == ": keep-alive")

    async def disturb(client):
        while min(map(len, results)) < 3:
            await asyncio.sleep(0.002)
        harm()
        while not stays_ready and (await client.get("/ready")).status_code == 200:
            await asyncio.sleep(0.05)
        assert (await client.get("/health")).status_code == 200
        if not stays_ready:  # /ready comes back only once every stream has been recomputed
            while (await client.get("/ready")).status_code != 200:
                await asyncio.sleep(0.01)
            metrics = (await client.get("/metrics")).text
            assert re.search(r"vllm:num_requests_waiting{.*} 0.0", metrics)

    async with httpx.AsyncClient(base_url=url, timeout=240) as client:
        tasks = [read(client, index) for index in range(16)] + ([disturb(client)] if harm else [])
        await asyncio.wait_for(asyncio.gather(*tasks), 300)
        assert (await client.get("/ready")).status_code == 200
    return results, sum(comments)


KILLED = "was killed by SIGKILL"
STOPPED = "rank 1 has not answered within --step-timeout, 4 s"
NGRAM = '--speculative-config={"method":"ngram","num_speculative_tokens":2}'


@pytest.mark.parametrize(
    ("flags", "harms"),
    [
        (["-tp=2"], [(1, signal.SIGSTOP, STOPPED)]),
        pytest.param(
            ["-tp=2"],
            [(1, signal.SIGKILL, f"rank 1 {KILLED}"), (1, signal.SIGSTOP, STOPPED)],
            marks=pytest.mark.full,
        ),
        pytest.param(
            [], [(0, signal.SIGKILL, f"the engine's process {KILLED}")], marks=pytest.mark.full
        ),
        pytest.param(
            ["-pp=2", NGRAM],
            [
                (0, signal.SIGKILL, f"rank 0 {KILLED}"),
                (0, signal.SIGSTOP, "rank 0 has not answered"),
            ],
            marks=pytest.mark.full,
        ),
    ],
    ids=["tp", "tp-twice", "alone", "pp"],
)
async def test_streams_go_on_as_if_undisturbed(tiny_llama, tmp_path, flags, harms):
    with serve(tmp_path, tiny_llama, *FLAGS, "--step-timeout=4", *flags) as server:
        expected, _ = await streams(server.url)
        assert all(len(each) == 120 for each in expected)
        for rank, how, named in harms:
            before = children(server.process.pid)
            got, keep_alives = await streams(server.url, lambda: os.kill(before[rank], how))  # noqa: B023
            assert got == expected
            assert keep_alives >= 16 or how == signal.SIGKILL
            assert f"Restarting the engine: {named}" in server.log.read_text()
            assert all(map(is_gone, before))
        assert "Traceback" not in server.log.read_text()
        metrics = httpx.get(f"{server.url}/metrics").text
        assert re.search(rf"core:engine_restarts_total{{.*}} {len(harms)}.0", metrics)


ENTRY = """
from core.plugins import ModelEntry, hookimpl
@hookimpl
def core_models():
    yield ModelEntry("Fragile", "fragile_model:Fragile")
"""
MODEL = """
import ctypes, gc, os, pathlib, time
from core_models_common.llama import Llama

class Fragile(Llama):
    def after_load(self):
        if pathlib.Path(__file__).with_name("hang").exists():
            time.sleep(600)

    def forward(self, batch):
        tokens = batch.token_ids.tolist()
        serving = gc.get_freeze_count()  # a rank freezes its objects once it has warmed up
        broken = serving and pathlib.Path(__file__).with_name("broken").exists()
        if tokens.count(66) > 2 or broken:
            ctypes.string_at(0)
        if tokens.count(77) > 2:
            pathlib.Path(__file__).with_name("hang").touch()
            time.sleep(600)
        return super().forward(batch)
"""
FRAGILE = {"hf_overrides": {"architectures": ["Fragile"]}, "enforce_eager": True}


@pytest.fixture
def fragile(install_plugin):
    yield install_plugin("fragile", ENTRY, fragile_model=MODEL)
    sys.modules.pop("fragile", None)


def test_a_request_that_keeps_killing_the_engine_is_failed_alone(fragile, tiny_llama):
    prompts, params = [[5, 6], [66] * 3, [7, 8]], SamplingParams(n=40, seed=1, ignore_eos=True)
    expected = tiny(tiny_llama).generate(prompts, params)
    with tiny(tiny_llama, distributed_executor_backend="mp", **FRAGILE) as llm:
        outputs = llm.generate(prompts, params)
        assert [each.finish_reason for each in outputs[1].outputs] == ["error"] * 40
        assert [each.outputs for each in outputs[::2]] == [each.outputs for each in expected[::2]]


@pytest.mark.full
def test_no_number_of_such_requests_uses_up_the_restarts(fragile, tiny_llama):
    with tiny(tiny_llama, distributed_executor_backend="mp", max_restarts=2, **FRAGILE) as llm:
        for _ in range(3):
            assert llm.generate([66] * 3)[0].outputs[0].finish_reason == "error"
        assert llm.generate([5])[0].outputs[0].finish_reason != "error"


@pytest.mark.full
def test_an_engine_that_crashes_on_every_request_is_not_restarted_for_ever(fragile, tiny_llama):
    llm = tiny(tiny_llama, distributed_executor_backend="mp", max_restarts=2, **FRAGILE)
    (fragile / "broken").touch()
    with llm, pytest.raises(EngineDeadError, match=r"SIGSEGV.*again after each of 2 restarts"):
        llm.generate([[5], [6], [7]])


@pytest.mark.full
def test_a_hung_step_and_then_hung_loads_end_with_the_first_cause(fragile, tiny_llama):
    limits = {"step_timeout": 2, "load_timeout": 20, "max_restarts": 1}
    llm = tiny(tiny_llama, distributed_executor_backend="mp", **FRAGILE, **limits)
    with llm, pytest.raises(EngineDeadError, match=r"no progress within --step-timeout.*again"):
        llm.generate([77] * 3)
    with pytest.raises(StartupError, match=r"While starting, .* no progress within --load-timeout"):
        tiny(tiny_llama, distributed_executor_backend="mp", **FRAGILE, **limits)


@pytest.mark.trials
def test_no_rank_outlives_a_server_that_is_killed_while_it_loads(tiny_llama, tmp_path):
    with serve(
        tmp_path, tiny_llama, *FLAGS, "-tp=2", f"--cache-dir={tmp_path}", wait=False
    ) as server:
        # The third is the process of the trials.
        family = wait_for(lambda: len(found := descendants(server.process.pid)) > 2 and found)
        os.kill(family[-1], signal.SIGSTOP)
        server.process.kill()
        wait_for(lambda: all(map(is_gone, family)), seconds=20)
