"""Real machine code for each target, from real configs. Nothing here runs it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.configs import SHAPES, model_argument
from tests.support.gpus import TARGETS
from tests.support.processes import run_core

ROOT = Path(__file__).parents[3]
SHALLOW = {"num_hidden_layers": 2, "first_k_dense_replace": 1}  # more layers add no variant
FULL = pytest.mark.full
NATIVE_FP8 = {"gfx942": "fp8_fp8", "gfx950": "f8f6f4", "sm_89": "e4m3", "sm_90": "wgmma.*e4m3"}


def compiling(**variables):
    unset = ("TRITON_INTERPRET", "CORE_PLATFORM")
    return {name: value for name, value in os.environ.items() if name not in unset} | variables


def report(model, flags, status=0, overrides=SHALLOW, **variables):
    """The table's rows, and the whole output."""
    arguments = [
        model_argument(model),
        "--compile",
        "--hf-overrides",
        json.dumps(overrides),
        *flags.split(),
    ]
    done = run_core("kernels", *arguments, env=compiling(**variables), timeout=1200)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    header, *lines = done.stdout.split("\n\n")[2].splitlines()
    return [dict(zip(header.split(), line.split(), strict=True)) for line in lines], done.stdout


def assert_sound(rows):
    assert not [row for row in rows if row["phase"] == "decode" and row["spills"] != "0"]
    kernels = ("attend", "attend_expanded", "multiply", "score", "prepare_chunks", "scan_chunks")
    heavy = [row for row in rows if row["kernel"] in kernels]
    assert heavy
    assert all(row["matrix"] != "-" and row["loads"] == "128" for row in heavy), heavy


def instructions(rows, kernel):
    return {row["matrix"] for row in rows if row["kernel"] == kernel}


def quantized(rows):
    return [row for row in rows if row["op"] != "linear_fp32"]


def matches(pattern, texts):
    return texts and all(re.search(pattern, text) for text in texts)


@FULL
@pytest.mark.parametrize(
    ("model", "flags", "instruction"),
    [
        ("deepseek-r1", "--target gfx950 --kv_cache_dtype fp8 -tp 8", "f8f6f4"),
        ("deepseek-r1", "--target gfx950 -tp 8 -q mxfp4", "v_mfma_scale"),
        ("deepseek-v2-lite", "--target sm_89 -tp 8 --enable-prefix-caching", "mma"),
        ("gpt2", "--target gfx90a", None),
        ("c4ai-command-r-v01", "--target sm_86 -tp 2 -q deepspeedfp --deepspeed-fp-bits 6", "mma"),
        ("llama-3.1-405b", "--target gfx942 -tp 8", None),
    ],
)
def test_the_set_ups_that_failed_elsewhere(model, flags, instruction):
    rows, output = report(model, flags)
    assert_sound(rows)
    assert not instruction or matches(instruction, instructions(quantized(rows), "multiply"))
    assert "Launches per layer" in output


@FULL
@pytest.mark.parametrize(("target", "units"), [("gfx942", 304), ("sm_90", 132)])
def test_r1(target, units):
    rows, _ = report("deepseek-r1", f"--target {target} -tp 8 --max-model-len 32768")
    assert_sound(rows)
    assert matches(NATIVE_FP8[target], instructions(quantized(rows), "multiply"))
    (decode,) = (row for row in rows if (row["kernel"], row["phase"]) == ("attend", "decode"))
    programs = int(decode["grid"].partition("=")[2])
    assert decode["tokens"].startswith("1-")
    assert units / 2 <= programs <= 32768 / 128  # so that each has keys to read


WITH_MTP = '--speculative-config {"method":"mtp","num_speculative_tokens":2}'
RECURRENT = {"convolve", "scan_tokens", "prepare_chunks", "scan_chunks", "normalize_gated"}
HYBRIDS = {  # flags, and kernels that must be among those compiled
    "qwen3.5-27b": (WITH_MTP, RECURRENT),
    "qwen3.5-35b-a3b": (WITH_MTP, RECURRENT | {"multiply"}),
    "qwen3.5-397b-a17b": (f"-tp 8 -q fp8 --kv-cache-dtype fp8 {WITH_MTP}", RECURRENT),
    "qwen3-next-80b-a3b": ("-tp 4 --enable-expert-parallel", RECURRENT | {"multiply"}),
    "gpt-oss-20b": ("", {"multiply"}),
    "gpt-oss-120b": ("-tp 2 --kv-cache-dtype fp8", {"multiply"}),
    "gemma-4-e2b": ("", {"cap_logits"}),
    "gemma-4-26b-a4b": ("", {"multiply", "cap_logits"}),
    "gemma-4-31b": ("-tp 2 --kv-cache-dtype fp8", {"cap_logits"}),
    "gemma-3-27b": ("", {"attend"}),
    "nemotron-3-nano-30b-a3b": ("", RECURRENT | {"multiply"}),
}


@FULL
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_90"])
@pytest.mark.parametrize("model", HYBRIDS)
def test_a_hybrid_family_at_its_real_size(model, target):
    flags, kernels = HYBRIDS[model]
    rows, _ = report(model, f"--target {target} --strict-kernels {flags}", overrides={})
    assert_sound(rows)
    assert kernels <= {row["kernel"] for row in rows}


def test_qwen3_5(tmp_path):
    config = SHAPES["qwen3.5-27b"]
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    shallow = config | {"text_config": config["text_config"] | layers}
    (tmp_path / "config.json").write_text(json.dumps(shallow))
    flags = "--target gfx942 --strict-kernels --max-num-batched-tokens 32 --max-num-seqs 1"
    rows, _ = report(tmp_path, flags, overrides={})
    assert_sound(rows)
    assert RECURRENT.issubset(row["kernel"] for row in rows)


EVERY_KERNEL = [
    ("deepseek-v3.2", "-tp 8 --kv-cache-dtype fp8"),
    ("deepseek-v2-lite", "-q mxfp4"),
    ("llama-3.1-8b", "-q fp7 --kv-cache-dtype fp8"),
    ("gpt2", "-q fp8"),
]


@FULL
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("model", "flags"), EVERY_KERNEL)
def test_every_kernel_for_every_target(model, flags, target):
    rows, _ = report(model, f"--target {target} {flags}")
    assert_sound(rows)
    if model == "deepseek-v3.2" and target in NATIVE_FP8:
        assert matches(NATIVE_FP8[target], instructions(quantized(rows), "multiply"))


@FULL
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_90"])
@pytest.mark.parametrize(
    ("model", "flags"),
    [("qwen3-235b-a22b-nvfp4", "-tp 2"), ("kimi-k2.5", "-tp 8"), ("llama-3.1-8b-gptq", "-tp 2")],
)
def test_a_published_4_bit_model(model, flags, target):
    rows, _ = report(model, f"--target {target} --strict-kernels {flags}")
    assert_sound(rows)
    assert instructions(rows, "multiply")


def build_packings(target, sizes, names, **variables):
    module = "tests.plugins.triton_kernels.packing_builds"
    command = [sys.executable, "-m", module, target, json.dumps(sizes), *names]
    builds = json.loads(subprocess.check_output(command, env=compiling(**variables), cwd=ROOT))
    assert {each["packing"] for each in builds} == set(names)
    assert not [each for each in builds if each["fault"]]
    return builds


@FULL
@pytest.mark.parametrize("target", TARGETS)
def test_each_kind_of_packing_for_every_target(target):
    names = ("nvfp4", "awq", "w8a8", "desc_act", "q5_k", "q6_k", "mxfp8")
    builds = build_packings(target, [1, 2048], names)
    assert not [each for each in builds if each["tokens"] == 1 and each["spills"]]
    multiplies = [each for each in builds if each["kernel"] == "multiply"]
    assert all(each["matrix"] and each["load_bits"] == 128 for each in multiplies)
    assert matches("[is]8", [each["matrix"] for each in multiplies if each["packing"] == "w8a8"])


@pytest.fixture(scope="module", params=["3.6.0", "3.7.1"])
def older_triton(request, tmp_path_factory):
    site = tmp_path_factory.mktemp("triton")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*pip, f"triton=={request.param}"], check=True)
    return str(site)


@FULL
@pytest.mark.parametrize(
    ("model", "flags", "target"),
    [
        (*EVERY_KERNEL[0], "gfx942"),
        (*EVERY_KERNEL[0], "sm_90"),
        (*EVERY_KERNEL[1], "gfx950"),
        (*EVERY_KERNEL[2], "sm_86"),
        (*EVERY_KERNEL[3], "gfx90a"),
    ],
)
def test_the_tritons_that_torch_brings(older_triton, model, flags, target):
    assert report(model, f"--target {target} {flags}", PYTHONPATH=older_triton)[0]


@FULL
@pytest.mark.parametrize(
    ("model", "target"),
    [("qwen3.5-35b-a3b", "sm_90"), ("gpt-oss-20b", "gfx942"), ("gemma-4-e2b", "gfx950")],
)
def test_hybrid_families_on_the_tritons_that_torch_brings(older_triton, model, target):
    assert report(model, f"--target {target}", overrides={}, PYTHONPATH=older_triton)[0]


@FULL
@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_packings_on_the_tritons_that_torch_brings(older_triton, target):
    names = ("nvfp4", "awq", "w8a8", "desc_act", "q5_k")
    build_packings(target, [1], names, PYTHONPATH=older_triton)


@FULL
def test_a_tile_that_does_not_fit_fails_the_command(tmp_path):
    tile = {"rows": 16, "columns": 256, "depth": 16, "warps": 4, "stages": 6}
    (tmp_path / "tiles").mkdir()
    (tmp_path / "tiles/sm_86.json").write_text(
        json.dumps({"attention 0 12x12x64 bfloat16 bfloat16": tile})
    )
    _, output = report("gpt2", f"--target sm_86 --cache-dir {tmp_path}", status=1)
    assert re.search(r"FAILED attend .* shared memory, where there are 99 KiB", output)


MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}


@pytest.mark.parametrize(
    ("target", "ranks", "model", "settings"),
    [
        ("sm_90", 1, "llama-3.1-8b", NGRAM | {"quantization": "fp8", "quantize_head": True}),
        pytest.param("gfx942", 8, "deepseek-v3.2", MTP | {"kv_cache_dtype": "fp8"}, marks=FULL),
        pytest.param("gfx942", 8, "deepseek-r1", MTP | {"kv_cache_dtype": "fp8"}, marks=FULL),
        pytest.param("sm_89", 8, "deepseek-v2-lite", {}, marks=FULL),
        pytest.param("sm_90", 8, "qwen3.5-397b-a17b", MTP, marks=FULL),
        pytest.param("gfx950", 1, "gpt-oss-20b", NGRAM, marks=FULL),
        pytest.param("gfx942", 1, "gemma-4-e2b", {}, marks=FULL),
        pytest.param("gfx942", 2, "nemotron-3-nano-30b-a3b", {}, marks=FULL),
    ],
)
def test_no_step_reads_the_device_or_needs_a_variant_that_was_not_tried_and_warmed(
    target, ranks, model, settings
):
    settings = settings | {
        "model": model_argument(model),
        "hf_overrides": {} if model in HYBRIDS else SHALLOW,
    }
    command = [sys.executable, "-m", "tests.plugins.triton_kernels.variants", target, str(ranks)]
    output = subprocess.check_output([*command, json.dumps(settings)], env=compiling(), cwd=ROOT)
    found = json.loads(output)
    assert len(found["served"]) > 8
    assert found["unwarmed"] == []
    assert found["untried"] == []
