"""The conformance kit, on subjects that are broken in one way each."""

import re
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

from core import ops
from core.attention import AttentionSpec, CacheSpec, attention
from core.cli.scaffold.command import render
from core.cli.scaffold.names import Names
from core.errors import StartupError
from core.platforms import Memory
from core.platforms.reference import ReferencePlatform
from core.testing import check_format, check_kernel, check_model, check_platform, write_checkpoint
from core.weights import Packing, quantize
from core_models_common.llama import Llama
from tests.support import quantized as q

full = pytest.mark.full
SHORT = {"prompt_tokens": 40, "new_tokens": 4, "max_num_batched_tokens": 32}
OURS = {"hf_overrides": {"architectures": ["AcmeForCausalLM"]}, "platform": "reference", **SHORT}
LINEAR = ops.LinearSpec("float32", 7, 9, Packing("float32"), True)
CACHE = CacheSpec((("k", 1, 8), ("v", 1, 8)), "float32", 16, window=50)


@pytest.fixture
def acme(install_plugin):
    """Installs the package that `core new-plugin` writes, with a piece of its code replaced."""

    def install(kind, old=None, new=None):
        site = install_plugin("acme_entry", "from acme.plugin import *\nCORE_API = 1")
        files = render(kind, Names.of("acme"))
        files = {path: text for path, text in files.items() if path.parts[0] == "acme"}
        assert not old or sum(text.count(old) for text in files.values()) == 1
        (site / "acme").mkdir()
        for path, text in files.items():
            (site / path).write_text(text.replace(old, new) if old else text)

    yield install
    for name in [name for name in sys.modules if name.startswith("acme")]:
        del sys.modules[name]


def test_writing_a_checkpoint_is_repeatable_and_leaves_the_callers_generator_alone(tmp_path):
    written = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        folder = write_checkpoint(tmp_path / str(seed), "gpt2", n_layer=1)
        assert torch.equal(torch.get_rng_state(), state)
        written.append((folder / "model.safetensors").read_bytes())
    assert written[0] == written[1]


EMBEDDED = "x = self.model.embed_tokens(batch.token_ids)"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (EMBEDDED, f"{EMBEDDED} * 2", "first token is already wrong"),
        (EMBEDDED, f"{EMBEDDED} * float('nan')", "up to nan"),
        ("rotary=rotary)", "rotary=rotary, scale=1)", "position is 1, where a token attends"),
        ("rotary=rotary)", "rotary=rotary, window=35)", "position is 35, after the first step"),
        (EMBEDDED, f"{EMBEDDED} + (batch.positions[:, None] > 40)", "position is 41, in decoding"),
        (EMBEDDED, f"{EMBEDDED}; x[batch.query_starts[1] :] += 1", "Only the second request"),
    ],
)
def test_a_wrong_model(acme, tiny_llama, old, new, message):
    acme("model", old, new)
    with pytest.raises(AssertionError, match=message):
        check_model(tiny_llama, **OURS)


def test_a_model_that_is_not_the_one_that_serves(acme, tiny_llama):
    acme("model")
    ours = import_module("acme.model").AcmeForCausalLM
    assert 0 < check_model(tiny_llama, served_by=ours, **OURS) < 0.002
    with pytest.raises(AssertionError, match=r"would not serve .*llama:Llama would"):
        check_model(tiny_llama, served_by=ours)


def test_the_fallback_does_not_pass_for_a_plugin_that_is_not_installed(tmp_path):
    folder = write_checkpoint(tmp_path, "olmo2")
    with pytest.raises(StartupError, match="Olmo2ForCausalLM, which no installed plugin provides"):
        check_model(folder)
    with pytest.raises(AssertionError, match=r"would not serve .*Fallback would"):
        check_model(folder, served_by=Llama, model_impl="auto")


def test_a_model_that_leaves_a_tensor_unread(tiny_llama, tmp_path):
    q.rewrite(tiny_llama, tmp_path, q.read_tensors(tiny_llama) | {"model.gate": torch.zeros(3)})
    with pytest.raises(AssertionError, match=r"no use for .*model.gate.*unused_tensors"):
        check_model(tmp_path, reference=tiny_llama, platform="reference", **SHORT)


@full
def test_a_model_that_cannot_be_captured(acme, tiny_llama):
    acme("model", EMBEDDED, f"{EMBEDDED}; x.sum().item()")
    with pytest.raises(AssertionError, match=r"cannot be captured.*enforce_eager"):
        check_model(tiny_llama, **OURS | {"platform": "cpu"})
    check_model(tiny_llama, enforce_eager=True, **OURS | {"platform": "cpu"})


def test_a_prompt_that_the_model_cannot_hold(tiny_llama):
    with pytest.raises(ValueError, match=r"holds 512\. Lower prompt_tokens"):
        check_model(tiny_llama, prompt_tokens=500, platform="reference")


TUNED = """
from core.plugins import Kernel, SettingsEntry, hookimpl
from core.settings import PluginSettings

class Tuning(PluginSettings):
    acme_gain: int = 1

def linear(x, weight, bias, *, settings: Tuning):
    return x @ weight.data.T * settings.acme_gain + bias

@hookimpl
def core_settings():
    yield SettingsEntry("acme_tuned:Tuning")

@hookimpl
def core_kernels():
    yield Kernel("linear", "acme", "acme_tuned:linear", platforms=("reference",))
"""
NO_BIAS = ("to(x.dtype), bias)", "to(x.dtype))")


def test_a_wrong_kernel(acme):
    acme("platform", *NO_BIAS)
    with pytest.raises(AssertionError, match=r"linear=acme differs .*acme.kernels:linear with"):
        check_kernel(ops.linear, LINEAR, "acme")


def test_a_plugins_own_settings_reach_its_kernel(install_plugin):
    install_plugin("acme_tuned", TUNED)
    check_kernel(ops.linear, LINEAR, "acme")
    with pytest.raises(AssertionError, match="differs from the reference"):
        check_kernel(ops.linear, LINEAR, "acme", acme_gain=2)
    del sys.modules["acme_tuned"]


def test_a_wrong_attention_backend(acme):
    acme("platform", "self.spec.cache.window or length", "length")
    with pytest.raises(AssertionError, match="attention=acme differs from the reference"):
        check_kernel(attention, AttentionSpec("float32", 2, 1, 8, 0.3, CACHE), "acme")


def test_a_kernel_that_is_not_there_or_declines(acme):
    acme("platform")
    with pytest.raises(AssertionError, match="Did you mean acme"):
        check_kernel(ops.linear, LINEAR, "acne")
    with pytest.raises(AssertionError, match=r"would not be chosen .*cannot read e2m1"):
        check_kernel(
            ops.linear, ops.LinearSpec("float32", 7, 9, Packing("e2m1", "float32"), False), "acme"
        )
    with pytest.raises(TypeError, match="rms_norm takes a NormSpec"):
        check_kernel(ops.rms_norm, LINEAR, "cpu")


ROUNDING = "quantize(weight.data, packing, window.widest)"
BY_ROW = 'Packing("e3m2", "float32", block=(1, GROUP))', 'Packing("e3m2", "float32")'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (ROUNDING, "quantize(weight.data * 2, packing)", "comes back .* with an error of 1 "),
        (ROUNDING, "weight", r"read gave .*torch.float32 \[96, 96\], where .*uint8 \[96, 72\]"),
        (
            "source.read(part, stored, window)",
            "source.read(part, stored, Window(slice(0, window.shape[0]), window.columns))",
            "Rank 1 of 2 holds rows 64 to 96",
        ),
        ('else ("linear",)', "else ()", "Quantizer quantises no matrix"),
    ],
)
def test_a_wrong_format(acme, tiny_llama, old, new, message):
    acme("quant", old, new)
    with pytest.raises(AssertionError, match=message):
        check_format(tiny_llama, quantization="acme", tolerance=0.06)


@pytest.mark.parametrize(
    ("widest", "message"),
    [
        (lambda values, widest: None, "Rank [01] of 2 holds columns .*`window.widest`"),
        pytest.param(lambda x, widest: widest if x.numel() else None, "for ever", marks=full),
    ],
)
def test_a_format_whose_ranks_do_not_share_a_rows_scale(
    acme, tiny_llama, monkeypatch, widest, message
):
    acme("quant", *BY_ROW)
    check_format(tiny_llama, quantization="acme", tolerance=0.06)
    monkeypatch.setattr("acme.format.quantize", lambda x, p, w: quantize(x, p, widest(x, w)))
    with pytest.raises(AssertionError, match=message):
        check_format(tiny_llama, quantization="acme", tolerance=0.06)


def test_a_quantised_checkpoint_needs_its_original(tiny_llama, tmp_path):
    quantized, _ = q.convert(tiny_llama, tmp_path, q.BLOCK_FP8, lambda _: q.block_fp8)
    with pytest.raises(ValueError, match="Pass the plain one as `original`"):
        check_format(quantized)


class LazyStream:
    """Runs each piece of work when its result is asked for."""

    upload, close = staticmethod(torch.from_numpy), staticmethod(lambda: None)

    def submit(self, work):
        return type("Pending", (), {"result": staticmethod(work)})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("name", "other", "name is 'other', and must be 'reference'"),
        ("memory", lambda _: Memory(total=1, available=2), "memory gave"),
        ("default_cache_bytes", lambda _, spare: 2 * spare, "default_cache_bytes takes"),
        ("zeros", lambda _, shape, dtype: torch.zeros(shape), "zeros gave torch.float32"),
        ("zeros", lambda _, shape, dtype: torch.ones(shape, dtype=dtype), "not zero"),
        ("stream", lambda _: LazyStream(), "does not run its work in the order"),
    ],
)
def test_a_wrong_platform(monkeypatch, name, value, message):
    monkeypatch.setattr(ReferencePlatform, name, value)
    with pytest.raises(AssertionError, match=message):
        check_platform("reference")


@full
def test_a_platform_whose_own_precision_is_too_coarse(monkeypatch):
    check_platform("reference")
    sound = ReferencePlatform.precision

    def coarse(self, stored):
        cache = "float8_e5m2" if self.settings.dtype == "auto" else "float32"
        return replace(sound(self, stored), cache=cache)

    monkeypatch.setattr(ReferencePlatform, "precision", coarse)
    with pytest.raises(AssertionError, match=r"--dtype auto.* though fp32 is right"):
        check_platform("reference")


@full
def test_a_platform_whose_replay_does_nothing(monkeypatch):
    stale = "core_cpu.capture.CallListCapturer.capture"
    monkeypatch.setattr(stale, lambda _, step: (step(), lambda: None))
    with pytest.raises(AssertionError, match=r"in decoding.*the capturer is at fault"):
        check_platform("cpu")


@full
def test_a_platform_whose_kernel_fails_its_trial(acme):
    acme("platform", "to(x.dtype), bias)", "to(x.dtype), bias) * 2")
    with pytest.raises(AssertionError, match=r"linear=acme is set aside.*check_kernel"):
        check_platform("acme")


@full
def test_the_manuals_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/testing-plugins.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
