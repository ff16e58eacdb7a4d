"""Each launcher for real, where only loopback exists if such a place can be made."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from core import SamplingParams
from core.errors import StartupError
from core.kernels.selection import adopt_kernels
from core.plugins import Registry
from tests.parallel.scenes import PROMPT
from tests.support import checkpoints
from tests.support import quantized as q
from tests.support.families import DEEPSEEK, V2_LITE
from tests.support.oracle import scored, tiny
from tests.support.processes import run_core

FULL = pytest.mark.full
LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys;"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1));"  # SIOCSIFFLAGS
    "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
)


@cache
def isolated_python():
    command = ["unshare", "--net", "--map-root-user", sys.executable, "-c", LOOPBACK_UP]
    works = (
        shutil.which("unshare")
        and not subprocess.run([*command, "-c", ""], capture_output=True).returncode
    )
    return command if works else [sys.executable]


def play(scene, folder, model, flags, **settings):
    """Checks the answer against one rank's, and returns all that the scene saw."""
    flags = [*flags.split(), "--dtype=float32"]
    command = [*isolated_python(), "-m", "tests.parallel.scenes", scene, folder, model, *flags]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    params = SamplingParams(
        temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    expected = scored(tiny(model, dtype="float32", **settings).generate(PROMPT, params)[0])
    tolerance = 4e-5 if "fp8" not in flags else 0.2  # where an fp8 cache may round otherwise
    torch.testing.assert_close(torch.tensor(seen["logprobs"]), expected, atol=tolerance, rtol=0)
    assert set(seen["listening"]) <= {"127.0.0.1"}
    return seen


@pytest.mark.parametrize("scene", [pytest.param("mp", marks=FULL), "ray"])
def test_tp_2_with_heads_that_do_not_divide_and_quantisation(models, tmp_path, scene):
    seen = play(scene, tmp_path, models("odd-heads"), "-tp 2 -q fp6", quantization="fp6")
    assert seen["ranks"] == [2]
    assert "GB/s" in seen["log"]


def test_under_torchrun_the_ranks_form_one_model_and_a_death_ends_the_job(tiny_llama, tmp_path):
    seen = play("torchrun-2", tmp_path, tiny_llama, "")
    assert seen["log"].count("Serving ") == 1
    assert seen["status"] == 1
    assert "Restarting" not in seen["log"]


@FULL
def test_replicas_under_torchrun(tiny_llama, tmp_path):
    play("torchrun-4", tmp_path, tiny_llama, "-dp 2")


@FULL
def test_a_ray_cluster_of_two_nodes_serves_and_recovers(tiny_llama, tmp_path):
    seen = play("ray-cluster", tmp_path, tiny_llama, "-tp 2")
    assert seen["ranks"] == [1, 1]
    assert seen["resumed"] == seen["logprobs"]
    assert "was killed by SIGKILL" in seen["log"]


@FULL
@pytest.mark.parametrize("launcher", ["ray", "ray-node-dies", "torchrun"])
def test_across_two_hosts_a_cut_link_is_named_and_under_ray_survived(
    tiny_llama, tmp_path, launcher
):
    if len(isolated_python()) == 1 or not shutil.which("ip"):
        pytest.skip("it needs network namespaces, and iproute2")
    command = [*isolated_python(), "-m", "tests.parallel.two_hosts", launcher, tmp_path, tiny_llama]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    params = SamplingParams(
        temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    expected = scored(tiny(tiny_llama, dtype="float32").generate(PROMPT, params)[0])
    torch.testing.assert_close(torch.tensor(seen["logprobs"]), expected, atol=4e-5, rtol=0)
    assert re.search(r"rank \d on 10.77.0.2 has not answered within --step-timeout", seen["log"])
    if launcher != "torchrun":
        assert seen["resumed"] == seen["logprobs"]
    else:
        assert seen["statuses"] == [1, 1]


def test_flags_that_contradict_torchrun():
    variables = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "8", "RANK": "3"}
    done = run_core("serve", "-tp", "4", env=os.environ | variables)
    assert "torchrun started 8 processes, but -tp, -pp and -dp multiply to 4" in done.stderr


def test_ranks_whose_plugins_differ_do_not_start(tiny_llama, monkeypatch):
    inventory = Registry.inventory
    monkeypatch.setattr(
        Registry, "inventory", lambda self: ["acme (acme 1.0)", *inventory(self)[1:]]
    )
    with pytest.raises(
        StartupError, match=r"rank \d lacks acme \(acme 1.0\) and has api \(core-llm"
    ):
        tiny(tiny_llama, tensor_parallel_size=2)


def test_a_rank_that_cannot_use_the_first_ones_kernel_says_so(tiny_llama):
    llm = tiny(tiny_llama)
    site = llm._engine.model_runner.graph_runner.model.lm_head.sites[0]
    with pytest.raises(
        StartupError, match=r"first chose triton for linear .* for the rocm or cuda"
    ):
        adopt_kernels(
            [site], Registry.discover(), SimpleNamespace(name="cpu"), {site.name: "triton"}
        )


SIXTEEN_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 16}


@FULL
def test_r1_with_an_fp8_cache_on_eight(tmp_path):
    plain = checkpoints.write(tmp_path / "plain", "deepseek_v3", **DEEPSEEK | SIXTEEN_HEADS)
    model = q.convert(plain, tmp_path, q.BLOCK_FP8, lambda _: q.block_fp8)[0]
    seen = play("mp", tmp_path, model, "--kv_cache_dtype fp8 -tp 8", kv_cache_dtype="fp8")
    assert seen["ranks"] == [8]


@FULL
def test_v2_lite_on_eight_under_ray_with_prefix_caching(tmp_path):
    model = checkpoints.write(tmp_path / "model", "deepseek_v2", **V2_LITE | SIXTEEN_HEADS)
    flags = "--tensor-parallel-size 8 --enable-prefix-caching --trust-remote-code"
    assert play("ray", tmp_path, model, flags)["ranks"] == [8]


@FULL
def test_gpt2_with_256_in_and_256_out(tmp_path):
    llm = tiny(checkpoints.write(tmp_path, "gpt2"), max_model_len=512)
    prompts = [checkpoints.random_tokens(256, seed) for seed in range(20)]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=256, ignore_eos=True))
    assert [len(each.outputs[0].token_ids) for each in outputs] == [256] * 20


@FULL
def test_command_r_on_two_with_deepspeedfp(tmp_path):
    model = checkpoints.write_family(tmp_path / "model", "cohere")
    flags = "-tp 2 --quantization deepspeedfp --deepspeed-fp-bits 6"
    play("mp", tmp_path, model, flags, quantization="deepspeedfp", deepspeed_fp_bits=6)


@FULL
def test_405b_under_torchrun_on_eight_with_no_tp(tmp_path):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 16}
    model = checkpoints.write(tmp_path / "model", "llama", **heads)
    assert play("torchrun-8", tmp_path, model, "")["log"].count("Serving ") == 1
