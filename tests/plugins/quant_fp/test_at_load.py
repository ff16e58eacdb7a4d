"""`-q`, against transformers on the dequantised weights."""

import gc
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from core import LLM
from core.cli import main
from core.cli.flags import parse_settings
from core.errors import StartupError
from core.platforms.resources import release_freed_memory
from core.plugins import Registry
from core.settings import EngineSettings, ModelSettings
from core.testing import check_format, check_model
from core.weights import quantize
from core_quant_fp.recipes import recipe
from core_quant_fp.rounding import column_importance, is_searched, round_matrix
from tests.support import checkpoints
from tests.support import quantized as q
from tests.support.oracle import PROSE, errors, expected_logprobs, reference_model, tiny

PROMPT = checkpoints.random_tokens(60)
# Settings, bits per weight, and bits of scale per group of so many weights (0 for a row).
FORMATS = {
    "fp8": ({}, 8, 32, 0),
    "mxfp4": ({}, 4, 8, 32),
    **{f"fp{bits}": ({}, bits, 16, 0) for bits in range(2, 8)},
    "fp6 e3": ({"quant_exp_bits": 3}, 6, 16, 0),
    **{
        f"deepspeedfp {b}": ({"deepspeed_fp_bits": b}, b, 32, 32 if b == 4 else 128)
        for b in (4, 6, 8, 12)
    },
}


def settings_of(name):
    return {"quantization": name.split()[0], **FORMATS[name][0]}


def dequantized(model, settings, head=False):
    chosen = recipe(ModelSettings(**settings))
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and (head or name != "lm_head"):
            values = module.weight.data
            packing = chosen.head if name == "lm_head" else chosen.general
            if is_searched(packing):  # the head of mxfp4
                weight = round_matrix(values, packing, column_importance(values))
            else:
                weight = quantize(values, packing)
            module.weight.data.copy_(weight.dequantize(slice(None), torch.float32))
    return model


def resident_bytes(llm):
    layers = list(llm._engine.model_runner.graph_runner.model.modules())
    weights = [piece[1] for layer in layers for piece in getattr(layer, "pieces", ())]
    tensors = {t.data_ptr(): t.nbytes for w in weights for t in (w.data, w.scales) if t is not None}
    return sum(tensors.values())


def anonymous_memory():
    gc.collect()
    release_freed_memory()
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.full
@pytest.mark.parametrize("name", FORMATS)
def test_smollm2_in_each_format(name):
    model = dequantized(reference_model(checkpoints.SMOL), settings_of(name))
    _, bits, scale_bits, group = FORMATS[name]
    shapes = [m.weight.shape for m in model.model.modules() if isinstance(m, torch.nn.Linear)]
    packed = sum(n * (k * bits + -(-k // (group or k)) * scale_bits) / 8 for n, k in shapes)
    implied = packed + 2 * model.lm_head.weight.numel()

    # Two bits wreck the model, which then magnifies the rounding of an fp16 cache to 0.03.
    exact = {"kv_cache_dtype": "float32"} if name == "fp2" else {}
    if bits == 4:  # which would otherwise round their inputs
        exact = {"dtype": "float32"}
    before = anonymous_memory()
    with LLM(checkpoints.SMOL, skip_tokenizer_init=True, **settings_of(name), **exact) as llm:
        # Beyond the weights, only the first huge page of each cache tensor and of a few tables.
        assert anonymous_memory() - before < implied + (170 << 20)
        tokens = AutoTokenizer.from_pretrained(checkpoints.SMOL)(PROSE)["input_ids"][:300]
        error, share = errors(llm, model, tokens, decode=4).mean(), resident_bytes(llm) / implied
    print(f"{name}: mean error {error:.1e}, resident {share:.3f} of implied")
    assert error < 0.02
    assert 0.95 < share < 1.05


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_with_ragged_rows_and_a_tied_head(tmp_path, name):
    folder = checkpoints.write(tmp_path, "llama", tie_word_embeddings=True)
    model = dequantized(reference_model(folder), settings_of(name), head=True)
    settings = {"platform": "reference", "quantize_head": True, **settings_of(name)}
    check_model(folder, reference=model, prompt_tokens=60, new_tokens=0, **settings)


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.full] * (each != "fp8")) for each in FORMATS]
)
def test_each_format_loses_what_its_mantissa_implies_on_one_rank_and_on_several(llama, name):
    half_a_step = 2.0 ** -(
        recipe(ModelSettings(**settings_of(name))).general.minifloat.mantissa + 1
    )
    # Two bits hold only zero and a row's peak, so most values are lost outright.
    tolerance = 0.9 if name == "fp2" else half_a_step
    assert check_format(llama, tolerance=tolerance, **settings_of(name)) > half_a_step / 4


def test_fp8_and_mxfp4_round_as_other_tools_do(llama, tmp_path):
    from compressed_tensors.quantization.utils.mxfp_utils import generate_mx_scales

    _, expected = q.convert(llama, tmp_path, None, lambda _: q.fp8((1, None)))
    llm = tiny(llama, platform="reference", dtype="float32", quantization="fp8")
    assert errors(llm, reference_model(expected), PROMPT).max() < 2e-4

    values = torch.randn(500, 64, generator=torch.manual_seed(0))
    ours = quantize(values, recipe(ModelSettings(quantization="mxfp4")).general).scales
    assert torch.equal(ours.float(), generate_mx_scales(values.view(500, 2, 32).abs().amax(-1)))


def test_a_quantised_checkpoint_is_kept_or_rounded_again(llama, tmp_path, caplog):
    quantized, plain = q.convert(llama, tmp_path, q.BLOCK_FP8, lambda _: q.block_fp8)
    same = tiny(quantized, platform="reference", dtype="float32", quantization="fp8")
    assert errors(same, reference_model(plain), PROMPT).max() < 2e-4
    assert "a second time" not in caplog.text

    again = tiny(quantized, platform="reference", dtype="float32", quantization="mxfp4")
    model = dequantized(reference_model(plain), {"quantization": "mxfp4"})
    assert errors(again, model, PROMPT).max() < 2e-4
    assert "a second time" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": "hqq"}, "It can make fp8, mxfp4"),
        ({"quantization": "deepspeedfp"}, "--deepspeed-fp-bits 4, 6, 8 or 12"),
        ({"quantization": "fp4", "quant_exp_bits": 4}, "from 1 to 3"),
        ({"quantization": "fp8", "quant_exp_bits": 5}, "Drop it"),
        ({"quantization": "fp6", "deepspeed_fp_bits": 6}, "Drop it"),
        ({"quantize_head": True}, "Add -q"),
        ({"quant_exp_bits": 3}, "Add -q"),
        ({"quantization": "fp6", "quant_exp_bits": 0}, "--quant-exp-bits should be greater"),
    ],
)
def test_bad_flags(llama, settings, message):
    with pytest.raises(StartupError, match=message):
        tiny(llama, **settings)


def test_the_plugins_options_are_still_attributes_of_the_settings(tmp_path, monkeypatch):
    (config := tmp_path / "a.yaml").write_text("quant-exp-bits: 3\ndeepspeed-fp-bits:")
    registry = Registry.discover()

    def parse(*flags):
        return parse_settings(registry.commands["serve"], ["-q", "fp6", *flags], registry)

    assert (parse().quant_exp_bits, EngineSettings().deepspeed_fp_bits) == (None, None)
    assert parse("--config", str(config)).quant_exp_bits == 3
    monkeypatch.setenv("CORE_QUANT_EXP_BITS", "4")
    assert parse("--config", str(config)).quant_exp_bits == 4
    assert parse("--quant-exp-bits=5").quant_exp_bits == 5
    assert EngineSettings.create(deepspeed_fp_bits=6).deepspeed_fp_bits == 6


def test_without_the_wheel_it_is_named(llama):
    with pytest.raises(StartupError, match="Install the core-llm-quant-fp wheel"):
        tiny(llama, quantization="fp8", disable_plugin="quant_fp", quant_exp_bits=None)


def test_perplexity_equals_transformers(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(PROSE, "utf-8-sig", newline="\r\n")
    folder = checkpoints.write(tmp_path / "model", "llama", vocab_size=49152, hidden_size=32)
    flags = ["--text", str(text), "--window=100", "--limit=250", "--tokenizer", checkpoints.SMOL]
    assert main(["eval", "perplexity", str(folder), "--dtype=float32", *flags]) == 0
    tokens = AutoTokenizer.from_pretrained(checkpoints.SMOL)(PROSE)["input_ids"][:250]
    model = reference_model(folder)
    expected = torch.cat([expected_logprobs(model, tokens[i : i + 100]) for i in (0, 100, 200)])
    _, value, _, count, *_ = capsys.readouterr().out.split()
    assert (float(value), count) == (
        pytest.approx((-expected.mean()).exp().item(), rel=1e-5),
        "247",
    )
