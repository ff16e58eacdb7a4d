"""Two real servers behind the real vllm-router."""

import json
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.parallel.test_launchers import isolated_python
from tests.support import checkpoints
from tests.support.checkpoints import SMOL
from tests.transfer.router_scene import IN_FLIGHT

FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "victim"),
    [
        ("llama", "server"),
        pytest.param("qwen3-next", "engine", marks=FULL),
        pytest.param("llama", "nobody", marks=FULL),
        pytest.param(SMOL, "server", marks=FULL),
    ],
)
def test_two_servers_give_the_bits_of_one_even_if_the_prefiller_dies_in_mid_transfer(
    tmp_path, family, victim
):
    model = smol = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
    if family != SMOL:
        model_type, changes = checkpoints.FAMILIES[family]
        model = checkpoints.write(tmp_path / "model", model_type, **changes | {"vocab_size": 49152})
    scene = ["-m", "tests.transfer.router_scene", tmp_path, victim, model, f"--tokenizer={smol}"]
    options = {"cwd": Path(__file__).parents[2], "capture_output": True, "text": True}
    done = subprocess.run([*isolated_python(), *scene], timeout=900, **options)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])

    compared = ["answers", "after the kill"]
    compared += ["after its return"] * (victim != "server")
    compared += ["unusual answers"] * (victim == "engine")
    for name in compared:
        for through_router, alone in zip(*seen.pop(name), strict=True):
            assert through_router == alone, name
    print(seen)
    for computed, prompt in seen["tokens computed by the decoder"]:
        assert computed < prompt / 4
    assert seen["addresses"] == ["127.0.0.1"]
    assert seen["pages reserved at the kill"] > 0
    assert (seen["failures before"], seen["failures after"]) == (0, IN_FLIGHT)
    assert seen["leases expired"] == seen["decoder restarts"] == 0
