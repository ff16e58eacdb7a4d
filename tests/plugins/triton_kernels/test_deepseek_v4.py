"""DeepSeek V4 on the Triton kernels: each op interpreted, a narrow model emulated, and the real
ones compiled."""

import re

import pytest

from core import SamplingParams, ops
from core.attention import CacheSpec, IndexSpec, compress, compressed_attention, indexer
from core.testing import check_kernel, check_model
from core.testing.checkpoints import seeded_model
from core.weights import Activations
from tests.plugins.triton_kernels.test_compiled import WITH_MTP, assert_sound, report
from tests.plugins.triton_kernels.test_emulated import MEAN_ERROR, assert_all_on_triton
from tests.support import deepseek_v4 as v4
from tests.support import hub
from tests.support.checkpoints import random_tokens
from tests.support.deepseek_v4_mtp import V4MTP
from tests.support.gpus import emulating
from tests.support.mtp import MTP
from tests.support.oracle import errors, tiny

FULL = pytest.mark.full
BF16, F32, FNUZ = "bfloat16", "float32", "float8_e4m3fnuz"
ONE = {"max_num_seqs": 1, "max_num_batched_tokens": 30, "strict_kernels": True}
FP8_INPUTS = Activations("e4m3fnuz", 128, "power_of_two")

QUICK = [
    (ops.mix_streams, ops.StreamsSpec(BF16, 4, 200, 20, 1e-6, 1e-6, FP8_INPUTS)),
    (ops.norm_rope, ops.NormRopeSpec(BF16, v4.ROTATED, 8, 1e-4)),
    (compress, v4.pooling_spec(140, 4, True, BF16)),
    (compressed_attention, v4.compressed_spec(2, 24, BF16, FNUZ, window=20, ratio=4, top_k=12)),
    (ops.route, ops.RouteSpec(F32, 20, 6, "sqrtsoftplus", norm=1, hashed=True)),
]
SLOW = [
    (ops.mix_streams, ops.StreamsSpec(F32, 3, 70, 2, 1e-3, 1e-6)),
    (ops.mix_streams, ops.StreamsSpec(F32, 4, 4200, 0, 1e-6, 1e-6)),
    (compress, v4.pooling_spec(40, 128)),
    (compressed_attention, v4.compressed_spec(3, 48, ratio=4, top_k=512)),
    (compressed_attention, v4.compressed_spec(8, 512, BF16, FNUZ, ratio=128)),
    (compressed_attention, v4.compressed_spec(18, 32, BF16, "float16")),
    (indexer, IndexSpec(BF16, 4, 16, 512, CacheSpec((("key", 1, 16),), FNUZ, 4, ratio=4))),
    (ops.route, ops.RouteSpec(F32, 384, 6, "sqrtsoftplus", True, norm=1, scale=2.5)),
    (
        ops.activation_quantize,
        ops.ActivationQuantizeSpec(BF16, 256, FP8_INPUTS, "silu", True, ops.Swiglu(10.0)),
    ),
]


@pytest.mark.parametrize(
    ("op", "spec"), [*QUICK, *(pytest.param(*case, marks=FULL) for case in SLOW)], ids=str
)
def test_a_kernel_matches_its_op(op, spec):
    check_kernel(op, spec, "triton", emulate="gfx942")


@FULL
def test_in_fp32_it_matches_transformers_past_300_tokens():
    settings = emulating("gfx942") | ONE | {"prompt_tokens": 381, "new_tokens": 6}
    print(check_model(hub.saved("deepseek-v4"), tolerance=1e-4, **settings))


@FULL
def test_the_published_formats_with_an_fnuz_cache(tmp_path, caplog):
    """The CPU's kernels round the cache too, but neither the activations nor the inputs."""
    model = seeded_model("deepseek_v4", v4.WIDE, v4.DISTRIBUTIONS, 1 / 16).eval()
    folder = v4.publish(tmp_path, model.state_dict(), v4.WIDE, "fp4")
    llm = tiny(folder, dtype=BF16, kv_cache_dtype="fp8", **emulating("gfx942") | ONE)
    error = errors(llm, model, random_tokens(381), decode=4)
    print(f"{error[:128].mean():.3f} in the window, {error[300:].mean():.3f} past 300 tokens")
    assert max(error.mean(), error[300:].mean()) < MEAN_ERROR["block-fp8"]
    assert_all_on_triton(llm, caplog)


@FULL
@pytest.mark.usefixtures("always_draft")
def test_replayed_steps_with_drafts_and_a_prefix_hit_equal_the_cpus(tmp_path):
    folder, prompt = V4MTP(tmp_path).folder, random_tokens(123)
    params = SamplingParams(temperature=0, max_tokens=9, logprobs=0, ignore_eos=True)
    expected = tiny(folder, dtype=F32).generate(prompt, params)[0].outputs[0]
    llm = tiny(folder, dtype=F32, speculative_config=MTP, **emulating("gfx942") | ONE)
    outputs = [llm.generate(prompt, params)[0] for _ in range(2)]
    assert [output.num_cached_tokens for output in outputs] == [0, 96]
    for output in outputs:
        (answer,) = output.outputs
        assert output.num_drafted_tokens
        assert answer.token_ids == expected.token_ids
        assert answer.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=2e-4)


@FULL
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_90"])
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("deepseek-v4-flash", f"-tp 8 --kv-cache-dtype fp8 {WITH_MTP}"),
        ("deepseek-v4-pro", "-tp 8 --enable-dp-attention --enable-expert-parallel"),
    ],
    ids=["flash", "pro"],
)
def test_the_real_sizes_compile_and_no_decode_spills(model, flags, target):
    flags += f" --target {target} --strict-kernels --max-num-batched-tokens 512"  # every tile
    rows, output = report(model, flags, overrides={"num_hidden_layers": 4})  # one of each kind
    assert_sound(rows)
    heavy = [row for row in rows if row["kernel"] in ("attend_compressed", "mix")]
    assert all(row["loads"] == "128" for row in heavy), heavy
    assert {"pool", "attend_compressed", "collapse", "score"} <= {row["kernel"] for row in rows}
    print(*re.findall("Launches per layer.*", output), sep="\n")
