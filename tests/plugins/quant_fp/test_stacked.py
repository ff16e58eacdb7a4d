"""gpt-oss's stacked MXFP4 experts, against transformers' own dequantiser."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from core.cli import main
from core.errors import StartupError
from core.loading.shards import ShardedCheckpoint
from core.parallel import Group
from core.parallel.shares import split
from core.weights import Capabilities, Part, Unquantized
from core.weights.matrix import plan_matrices
from core_quant_fp.reader import QuantizedCheckpoint
from tests.support import checkpoints
from tests.support.oracle import errors, reference_model, scored, scoring, tiny
from tests.support.quantized import rewrite

EXPERTS, HIDDEN, WIDTH = 3, 64, 160
NAME = "model.layers.0.mlp.experts"
PROMPT = checkpoints.random_tokens(40)
EXACT = {"platform": "reference", "dtype": "float32"}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A checkpoint with random codes and scales, and the same one dequantised by transformers."""
    shape = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "head_dim": 16}
    shape |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "sliding_window": 12}
    plain = checkpoints.write(tmp_path_factory.mktemp("plain"), "gpt_oss", **shape)
    packed, generator = tmp_path_factory.mktemp("packed"), torch.Generator().manual_seed(0)
    tensors = {name: each.clone() for name, each in load_file(plain / "model.safetensors").items()}
    stored = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = stored.pop(name).shape
        size = (count, outputs, inputs // 32)
        blocks = torch.randint(256, (*size, 16), generator=generator).byte()
        scales = torch.randint(121, 125, size, generator=generator).byte()
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, plain / "model.safetensors", metadata={"format": "pt"})
    save_file(stored, packed / "model.safetensors")
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": MXFP4}
    (packed / "config.json").write_text(json.dumps(config))
    return plain, packed


@pytest.mark.parametrize("ranks", [1, 2, 4])  # of four, the third has a short share, the last none
@pytest.mark.parametrize("quantized", [False, True])
def test_every_ranks_share_is_exact(folders, ranks, quantized):
    checkpoint = ShardedCheckpoint([folders[quantized] / "model.safetensors"], "model.")
    format = QuantizedCheckpoint(checkpoint, MXFP4) if quantized else Unquantized(checkpoint)
    tensors = load_file(folders[0] / "model.safetensors")

    def read(tensor, *shape, **layout):
        slab = (f"{NAME}.{tensor}", 1, EXPERTS)
        part = Part(f"{NAME}.1.part", *shape, transposed=True, slab=slab, **layout)
        (matrix,) = plan_matrices([part], format, None, Capabilities())
        weight = matrix.load(format, lambda peaks: peaks).dequantize(slice(None), torch.float32)
        return weight, part.read_bias(checkpoint)

    def padded(rows, share):
        return torch.cat(
            [rows[share.span], rows.new_zeros(share.width - len(share), *rows.shape[1:])]
        )

    for rank in range(ranks):
        share = split(WIDTH, 32, Group(rank, ranks))
        for index in range(2):
            layout = {"row_share": share, "section": (index, 2), "interleaved": True}
            weight, bias = read("gate_up_proj", WIDTH, HIDDEN, **layout)
            assert weight.equal(padded(tensors[f"{NAME}.gate_up_proj"][1, :, index::2].T, share))
            assert bias.equal(padded(tensors[f"{NAME}.gate_up_proj_bias"][1, index::2], share))
        weight, _ = read("down_proj", HIDDEN, WIDTH, column_share=share)
        assert weight.T.equal(padded(tensors[f"{NAME}.down_proj"][1], share))


def full(settings):
    return pytest.param(settings, marks=pytest.mark.full, id=str(settings))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model_impl": "transformers"},
        full({"quantization": "mxfp4"}),
        full({"platform": "cpu"}),
        full({"tensor_parallel_size": 2}),
        full({"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        full({"tensor_parallel_size": 2, "model_impl": "transformers"}),
    ],
    ids=str,
)
def test_it_serves_as_transformers_does(folders, caplog, settings):
    with tiny(folders[1], **EXACT | settings) as llm:
        assert errors(llm, reference_model(folders[0]), PROMPT, decode=3).max() < 2e-4
    assert "no use for" not in caplog.text


def test_dummy_weights_take_the_room_of_the_real_ones(folders, capsys):
    sizes = []
    for load_format in ("auto", "dummy"):
        assert main(["plan", str(folders[1]), "--load-format", load_format, "--json"]) == 0
        sizes.append(json.loads(capsys.readouterr().out)["weight_bytes_per_device"])
    assert sizes[0] == sizes[1]
    llm = tiny(folders[1], load_format="dummy", **EXACT)
    assert scored(llm.generate(PROMPT, scoring(2))[0]).isfinite().all()


@pytest.mark.parametrize("source", [0, 1], ids=["plain", "packed"])
def test_an_export_loads_again(folders, tmp_path, source):
    assert main(["quantize", str(folders[source]), "-q", "mxfp4", "-o", f"{tmp_path}/out"]) == 0
    at_load = tiny(folders[source], quantization="mxfp4", **EXACT).generate(PROMPT, scoring(2))
    exported = tiny(tmp_path / "out", **EXACT).generate(PROMPT, scoring(2))
    assert scored(exported[0]).equal(scored(at_load[0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: None, "no tensor .*down_proj_scales"),
        (lambda scales: scales[..., 1:].contiguous(), "down_proj_scales .* has the shape"),
        (lambda scales: scales.float(), "down_proj_scales is stored as torch.float32"),
    ],
)
def test_bad_scales_are_reported(folders, tmp_path, change, message):
    tensors, name = load_file(folders[1] / "model.safetensors"), f"{NAME}.down_proj_scales"
    tensors[name] = change(tensors[name])
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folders[1] / "config.json").read_bytes())
    with pytest.raises(StartupError, match=message):
        tiny(tmp_path, **EXACT)


def test_another_quantised_stack_is_refused_by_name(folders, tmp_path):
    tensors = {
        name: each.to(torch.float8_e4m3fn) if name.endswith("_proj") else each
        for name, each in load_file(folders[0] / "model.safetensors").items()
    }
    config = {"quant_method": "modelopt", "quant_algo": "FP8"}
    with pytest.raises(StartupError, match="gate_up_proj holds all of a layer's quantised experts"):
        tiny(rewrite(folders[0], tmp_path, tensors, quantization_config=config), **EXACT)
