"""`core quantize`."""

import json
import multiprocessing
import signal

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from core import SamplingParams
from core.cli import main
from core.errors import StartupError
from core.inspection import inspect_model
from core.plugins.configuration import configure
from core.testing import check_format
from core.weights import Window
from core_quant_fp import writer
from tests.plugins.quant_fp.test_at_load import PROMPT, dequantized
from tests.support import checkpoints
from tests.support import quantized as q
from tests.support.oracle import errors, reference_model, scored, tiny
from tests.support.published import LAYOUTS, decompress


def export(source, folder, *flags):
    return main(["quantize", str(source), "-o", str(folder), *flags])


def logprobs(folder, **settings):
    llm = tiny(folder, platform="reference", **settings)
    return scored(llm.generate(PROMPT, SamplingParams(max_tokens=0, prompt_logprobs=0))[0])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("name", ["fp8", "mxfp4", "fp5", "deepspeedfp", "nvfp4", "int8", "int4"])
def test_the_folder_serves_as_quantising_at_load_does(tmp_path, monkeypatch, caplog, family, name):
    monkeypatch.setattr("core_quant_fp.writer.SHARD_BYTES", 100_000)
    source, folder = checkpoints.write(tmp_path / "source", family), tmp_path / "out"
    bits = {"deepspeed_fp_bits": 12} if name == "deepspeedfp" else {}
    assert export(source, folder, "-q", name, *(f"--{k}={v}" for k, v in bits.items())) == 0
    assert (folder / "model.safetensors.index.json").exists()
    assert torch.equal(logprobs(folder), logprobs(source, quantization=name, **bits))
    assert "no use for" not in caplog.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_compressed_tensors_reads_the_same_weights_back(llama, tmp_path, name):
    export(llama, tmp_path, "-q", name)
    dtype = torch.float32 if name == "fp8" else torch.bfloat16
    unpack = CompressedTensorsConfig(run_compressed=False)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype, quantization_config=unpack)
    for key, ours in (
        dequantized(reference_model(llama), {"quantization": name}).state_dict().items()
    ):
        assert torch.equal(theirs.state_dict()[key].float(), ours), key


def matrices(folder, **settings):
    """Each matrix as Core reads it."""
    model = inspect_model(*configure(model=folder, **settings))
    weights = {p.module: model.format.read(p, k, Window.of(p)) for p, k in model.parts.items()}
    return {name: each.dequantize(slice(None), torch.float32) for name, each in weights.items()}


@pytest.mark.parametrize(
    ("layout", "name"),
    [(None, "int8"), (None, "nvfp4"), pytest.param("awq", "int4", marks=pytest.mark.full)],
)
def test_compressed_tensors_reads_integers_and_a_mixture_back(llama, tmp_path, layout, name):
    """nvfp4 has an int8 head. AWQ is 4-bit already, so only its layout changes."""
    source = q.convert(llama, tmp_path, *LAYOUTS[layout])[0] if layout else llama
    assert export(source, tmp_path / "out", "-q", name, *["--quantize-head"] * (not layout)) == 0
    # The library matches each module to its group. transformers would apply one group to all.
    stated = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    model, stored = reference_model(llama), q.read_tensors(tmp_path / "out")
    apply_quantization_config(model, QuantizationConfig.model_validate(stated))
    for module, ours in matrices(source, quantization=name, quantize_head=not layout).items():
        own = {k.rpartition(".")[2]: v for k, v in stored.items() if k.startswith(f"{module}.")}
        scheme = getattr(model.get_submodule(module), "quantization_scheme", None)
        theirs = decompress(own, scheme, scheme.format) if scheme else own["weight"].float()
        assert torch.equal(theirs, ours), module


def test_core_packed_holds_a_tied_head_once_and_is_sharded_exactly(tmp_path):
    source = checkpoints.write(tmp_path / "source", "llama", tie_word_embeddings=True)
    folder = tmp_path / "out"
    assert export(source, folder, "-q", "int4", "--quantize-head") == 0
    assert not [
        name
        for name, each in q.read_tensors(folder).items()
        if name.endswith(".weight") and each.dim() == 2
    ]
    assert torch.equal(logprobs(folder), logprobs(source, quantization="int4", quantize_head=True))
    check_format(folder, original=source, tolerance=0.1)


def test_version_1_of_core_packed_stays_readable(tiny_llama, tmp_path):
    """The bytes and the config here are the format's. They may never change."""
    module, tensors = "model.layers.0.self_attn.o_proj", q.read_tensors(tiny_llama)
    del tensors[f"{module}.weight"]
    stored = {
        "packed": torch.full((96, 48), 0xF2).byte(),
        "scale": torch.tensor([1, 2, 3]).char().repeat(96, 1),
        "offset": torch.tensor([4, 5, 6]).char().repeat(96, 1),
        "outer_scale": torch.tensor([0.5, 0.25]).half().repeat(96, 1),
        "outer_offset": torch.tensor([-1, -2]).half().repeat(96, 1),
    }
    tensors |= {f"{module}.weight_{name}": each for name, each in stored.items()}
    packing = {"element": "uint4", "scale": "int8", "block": [1, 32], "offset": "additive"}
    packing |= {"outer": "float16", "outer_group": 64}

    def read(version=1, **changes):
        groups = [{"packing": packing | changes, "modules": [module]}]
        config = {"quant_method": "core_packed", "format_version": version, "groups": groups}
        return matrices(q.rewrite(tiny_llama, tmp_path, tensors, quantization_config=config))

    pairs = torch.tensor([[-3, 3.5], [-3, 10], [-10.5, -0.75]])  # the codes 2 and 15 of each group
    assert torch.equal(read()[module], pairs.repeat(96, 1, 16).flatten(1))
    for changes, message in (
        ({"version": 2}, "version 2.*Upgrade"),
        ({"scale": "int9"}, "not as `core quantize` writes"),
        ({"outer_group": 48}, "which Core cannot read"),
        ({"scale": "float16"}, "weight_scale is stored as torch.int8"),
    ):
        with pytest.raises(StartupError, match=message):
            read(**changes)


def test_a_quantised_head_parts_from_its_embedding(tmp_path):
    source = checkpoints.write(tmp_path / "source", "llama", tie_word_embeddings=True)
    export(source, tmp_path / "out", "-q", "fp6", "--quantize-head")
    model = reference_model(source)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model = dequantized(model, {"quantization": "fp6"}, head=True)
    llm = tiny(tmp_path / "out", platform="reference", dtype="float32")
    assert errors(llm, model, PROMPT).max() < 2e-4


def test_version_1_of_the_format_stays_readable(tiny_llama, tmp_path):
    """The bytes and the config here are the format's. They may never change."""
    module, tensors = "model.layers.0.self_attn.o_proj", q.read_tensors(tiny_llama)
    row = torch.tensor([0.125, -1, 7.5, 2.25]).repeat(24)  # the codes 1, 40, 31 and 17
    plain = q.rewrite(
        tiny_llama, tmp_path / "plain", tensors | {f"{module}.weight": row.repeat(96, 1) / 64}
    )
    del tensors[f"{module}.weight"]
    tensors[f"{module}.weight_packed"] = torch.tensor([0x01, 0xFA, 0x45]).byte().repeat(96, 24)
    tensors[f"{module}.weight_scale"] = torch.full((96, 1), 1 / 64).half()
    config = json.loads(
        '{"quant_method": "core_fp", "format_version": 1, "element": "e2m3", "group_size": 0,'
        ' "scale_dtype": "float16", "ignore": ["lm_head"]}'
    )
    stored = q.rewrite(tiny_llama, tmp_path / "stored", tensors, quantization_config=config)
    assert torch.equal(logprobs(stored), logprobs(plain))
    with pytest.raises(StartupError, match=r"version 2.*Upgrade"):
        logprobs(stored, hf_overrides={"quantization_config": config | {"format_version": 2}})


def test_refusals_touch_nothing(llama, tmp_path, capsys):
    (tmp_path / "mine").write_text("keep")
    assert export(llama, tmp_path, "-q", "fp8") == 1
    assert export(llama, tmp_path / "out") == 1
    assert main(["quantize", str(llama), "-q", "fp8"]) == 1
    messages = capsys.readouterr().err
    assert all(
        part in messages for part in ("already exists", "-q with one of", "--output is required")
    )
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_failure_midway_leaves_nothing(llama, tmp_path, capsys):
    tensors = q.read_tensors(llama)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    assert (
        export(q.rewrite(llama, tmp_path / "source", tensors), tmp_path / "out", "-q", "fp8") == 1
    )
    assert "layers.1.mlp.up_proj.weight: it holds NaN" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_half_checkpoint(llama, tmp_path, how):
    def export_until_the_signal():
        torch.set_num_threads(1)  # the thread pool does not survive a fork
        writer.SHARD_BYTES = 100_000
        writer.ShardWriter.finish = lambda _: signal.raise_signal(how)
        export(llama, folder, "-q", "fp6")

    folder = tmp_path / "out"
    run = multiprocessing.get_context("fork").Process(target=export_until_the_signal, daemon=True)
    run.start()
    run.join(120)
    assert run.exitcode == (-how if how == signal.SIGKILL else 128 + how)
    assert bool(list(tmp_path.glob(".*/*"))) == (how == signal.SIGKILL)  # SIGTERM cleans up
    assert not folder.exists()
    assert not list(tmp_path.rglob("config.json"))
    handler = signal.getsignal(signal.SIGTERM)
    assert export(llama, folder, "-q", "fp8") == 0
    assert signal.getsignal(signal.SIGTERM) == handler
    assert list(tmp_path.iterdir()) == [folder]
