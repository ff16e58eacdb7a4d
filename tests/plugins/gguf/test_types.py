"""Every quantised type, against the gguf library's own decoders."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from core.weights import Part, Window
from core_quant_int.gguf.checkpoint import GgufCheckpoint
from core_quant_int.gguf.format import GgufFormat
from tests.support.gguf_files import write_gguf

PACKED = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4", "F16", "BF16"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
)
ROWS, COLUMNS = 12, 768
METADATA = {"general.architecture": "qwen3moe", "block_count": 1}
VALUES = np.random.default_rng(0).normal(0, 0.05, (ROWS, COLUMNS)).astype(np.float32)


def read(format, part, window):
    packing = format.plan(part)
    return format.read(part, packing, window).dequantize(slice(None), torch.float32)


@pytest.mark.parametrize("name", [*PACKED, "IQ4_NL", "IQ4_XS", "IQ2_XXS", "TQ2_0"])
def test_a_type_decodes_as_the_library_does(tmp_path, name, caplog, monkeypatch):
    monkeypatch.setattr("core_quant_int.gguf.checkpoint.CHUNK_WEIGHTS", 5 * COLUMNS)
    path = write_gguf(
        tmp_path / "a.gguf", METADATA, {"output.weight": VALUES}, lambda _: Type[name]
    )
    (stored,) = gguf.GGUFReader(path).tensors
    expected = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    format, part = GgufFormat(GgufCheckpoint([path])), Part("lm_head", ROWS, COLUMNS)
    if not format.plan(part).scale and name not in PACKED:
        expected = expected.half().float()

    assert torch.equal(read(format, part, Window.of(part)), expected)
    assert torch.equal(
        read(format, part, Window(slice(3, 11), slice(256, 512))), expected[3:11, 256:512]
    )
    assert read(format, part, Window(slice(0, 0), slice(0, COLUMNS))).numel() == 0
    assert caplog.text.count(f"{name} tensors such as output.weight are widened") == (
        name not in PACKED
    )
    if name in PACKED:  # a K-quant's scales take a byte each, in place of four or six bits
        limit = 1.2 if name == "Q2_K" else 1.04
        assert format.plan(part).nbytes(ROWS, COLUMNS) <= limit * stored.n_bytes


def test_gate_and_up_experts_of_different_types_are_widened_alike(tmp_path, caplog):
    experts = {f"blk.0.ffn_{name}_exps.weight": VALUES.reshape(2, 6, -1) for name in ("gate", "up")}
    path = write_gguf(
        tmp_path / "a.gguf",
        METADATA,
        experts,
        lambda name: Type.Q4_0 if "up" in name else Type.Q8_0,
    )
    format = GgufFormat(GgufCheckpoint([path]))
    gate, up = (Part(f"model.layers.0.mlp.experts.1.{n}_proj", 6, COLUMNS) for n in ("gate", "up"))
    assert format.plan(gate) == format.plan(up)
    assert (read(format, gate, Window.of(gate)) - torch.tensor(VALUES[6:])).abs().max() < 1e-3
    assert "widened" in caplog.text
