"""The kernels that images change: attention with two-way spans or multimodal rope, and offsets."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from core import ops
from core.attention import attention
from core.step.rope_offsets import offset_positions
from core.testing import check_kernel
from tests.configs import SHAPES
from tests.plugins.cpu.specs import attention_spec
from tests.plugins.triton_kernels.cases import BF16, FNUZ, grouped
from tests.plugins.triton_kernels.test_compiled import ROOT, assert_sound, compiling, report
from tests.support.gpus import shorten_attention_trials

FULL = pytest.mark.full
TWO_WAY = grouped(BF16, 2, 1, 16, f"float8_{FNUZ}", window=20, rotary_dim=16, two_way=True)
MULTIMODAL_ROPE = grouped(BF16, 2, 1, 32, BF16, rotary_dim=8, rope_positions=True)


@pytest.mark.parametrize("window", [None, 20, 300])
def test_two_way_attention_on_the_cpu(window):
    check_kernel(attention, attention_spec(6, 2, 24, "float16", window=window, two_way=True), "cpu")


@pytest.mark.parametrize(
    ("target", "op", "spec"),
    [
        ("gfx942", attention, TWO_WAY),
        ("sm_90", attention, MULTIMODAL_ROPE),
        ("gfx950", offset_positions, ops.Spec("int32")),
    ],
    ids=["two-way", "multimodal rope", "offsets"],
)
def test_in_the_interpreter(monkeypatch, target, op, spec):
    shorten_attention_trials(monkeypatch)
    check_kernel(op, spec, "triton", emulate=target)


@FULL
def test_two_way_attention_through_its_whole_trial():
    spec = grouped(BF16, 2, 1, 16, BF16, rotary_dim=16, two_way=True)
    check_kernel(attention, spec, "triton", emulate="gfx950")


def test_the_trial_fails_a_kernel_that_ignores_the_spans(monkeypatch):
    from core_cpu.attention import PagedAttention

    def causal(self, batch, *inputs, call=PagedAttention.__call__):
        return call(self, replace(batch, span_ends=None), *inputs)

    monkeypatch.setattr(PagedAttention, "__call__", causal)
    with pytest.raises(AssertionError, match="differs from"):
        check_kernel(attention, attention_spec(2, 1, 16, "float16", two_way=True), "cpu")


@FULL
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_90"])
def test_they_compile(target):
    command = [sys.executable, "-m", "tests.images.builds", target]
    builds = json.loads(subprocess.check_output(command, env=compiling(), cwd=ROOT))
    assert not [
        each for each in builds if each["fault"] or (each["tokens"] == 1 and each["spills"])
    ]
    assert {"add_rope_offsets", "rotate_and_cache"} < {each["kernel"] for each in builds}
    two_way = [each for each in builds if each["two_way"] and each["kernel"] == "attend"]
    assert [each["tokens"] for each in two_way if each["matrix"]] == [1, 280]


TOWERS = {  # changes to the default tower, the first layer's type, and a kernel to expect
    "qwen3.5-27b": ({"out_hidden_size": 5120}, "linear_attention", "add_rope_offsets"),
    "gemma-4-31b": ({"hidden_size": 1152, "head_dim": 72}, "sliding_attention", "attend"),
}


@FULL
@pytest.mark.parametrize("model", TOWERS)
def test_a_model_with_its_tower_compiles_at_its_real_size(tmp_path, model):
    vision, first, kernel = TOWERS[model]
    layers = {"num_hidden_layers": 2, "layer_types": [first, "full_attention"]}
    config = SHAPES[model] | {"text_config": SHAPES[model]["text_config"] | layers}
    (tmp_path / "config.json").write_text(json.dumps(config | {"vision_config": vision}))
    (tmp_path / "preprocessor_config.json").write_text('{"do_rescale": true}')
    flags = "--target gfx942 --strict-kernels --max-num-batched-tokens 288 --max-num-seqs 1"
    rows, output = report(tmp_path, flags, overrides={})
    assert_sound(rows)
    assert kernel in {row["kernel"] for row in rows}
    assert "two_way" in output or "rope_positions" in output
