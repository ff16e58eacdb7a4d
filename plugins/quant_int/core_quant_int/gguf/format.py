"""Reads the matrices of a GGUF file, in their own quantised types where Core has a packing."""

import logging
import math
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from msgspec.structs import replace

from core.errors import StartupError
from core.weights import (
    Checkpoint,
    Packing,
    Part,
    Unquantized,
    Weight,
    WeightFormat,
    Window,
    pack_bits,
)
from core_quant_int.gguf.blocks import BLOCK_TYPES, Tensors
from core_quant_int.gguf.checkpoint import FLOATS, GgufCheckpoint, chunks
from core_quant_int.gguf.views import LatentExpansion, View

log = logging.getLogger("core.quant_int")


def open_format(checkpoint: Checkpoint, config: dict[str, Any]) -> WeightFormat:
    if isinstance(checkpoint, GgufCheckpoint):
        return GgufFormat(checkpoint)
    if checkpoint.synthetic:
        return _DummyFormat(checkpoint, config)
    raise StartupError("config.json says that the weights are GGUF. Name the .gguf file itself.")


class GgufFormat(WeightFormat):
    """The format of a GGUF file, in which each tensor has a type of its own."""

    checkpoint: GgufCheckpoint
    granule = 32

    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        self.checkpoint = checkpoint
        tensors = {view.tensor.name: view.tensor for view in checkpoint.views.values()}
        self.quantized = any(tensor.type not in FLOATS for tensor in tensors.values())
        # A layer's gate and up experts are one weight, so they can stay packed only if alike.
        self._mismatched = {
            name
            for gate, tensor in tensors.items()
            if (up := gate.replace("ffn_gate_exps", "ffn_up_exps")) in tensors
            and tensors[up].type != tensor.type
            for name in (gate, up)
        }
        self._warned: set[Type] = set()

    def plan(self, part: Part) -> Packing:
        name = f"{part.module}.weight"
        dtype = self.checkpoint.expect(name, (part.outputs, part.inputs))
        view, floats = self.checkpoint.view(name), Packing(str(dtype).removeprefix("torch."))
        kind, blocks = view.tensor.type, BLOCK_TYPES.get(view.tensor.type)
        if isinstance(view, LatentExpansion):  # its layer decodes it in any format
            return floats if kind in FLOATS and view.keys.type == kind else Packing("float32")
        if kind in FLOATS:
            return floats
        whole_groups = blocks and view.run_length % blocks.packing.block[1] == 0
        if not blocks or not whole_groups or view.tensor.name in self._mismatched:
            self._warn_of_widening(view, floats)
            return floats
        if blocks.widened:
            self._warn_of_widening(view, blocks.packing)
        if outer := blocks.packing.outer_group:
            return replace(blocks.packing, outer_group=math.gcd(outer, view.run_length))
        return blocks.packing

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        name, weight = f"{part.module}.weight", Weight.empty(packing, *window.shape)
        if not packing.scale:
            self.checkpoint.read_into(weight.data, name, window.rows.start, window.columns.start)
        elif all(window.shape):
            view, targets = self.checkpoint.view(name), weight.tensors()
            for rows, place in chunks(window.rows, part.inputs):
                for field, values in _unpack(view, packing, rows, window.columns).items():
                    packs = field == "data" and packing.bits < 8
                    targets[field][place] = pack_bits(values, packing.bits) if packs else values
            self.checkpoint.bytes_read += window.shape[0] * view.tensor.row_bytes
        return weight

    def _warn_of_widening(self, view: View, packing: Packing) -> None:
        kind = view.tensor.type
        if kind not in self._warned:
            self._warned.add(kind)
            weights, size = GGML_QUANT_SIZES[kind]
            log.warning(
                "%s tensors such as %s are widened from %.1f bits a weight to %.1f, and take that "
                "much more memory and time. Q8_0, Q4_0, Q5_0, the K-quants and MXFP4 stay packed.",
                *(kind.name, view.tensor.name, 8 * size / weights, packing.nbytes(1, 256) / 32),
            )


def _unpack(view: View, packing: Packing, rows: slice, columns: slice) -> Tensors:
    """The tensors of a window, with one code in each byte."""
    kind, width = view.tensor.type, view.tensor.shape[-1]
    weights, size = GGML_QUANT_SIZES[kind]
    stored = torch.from_numpy(view.stored_rows(rows))
    if view.columns is None:  # only the window's blocks are needed
        stored = stored[:, columns.start // weights * size : columns.stop // weights * size]
    tensors = {}
    for field, values in BLOCK_TYPES[kind].unpack(stored.reshape(-1, size)).items():
        values = values.reshape(len(stored), -1)
        if view.columns is not None:
            if field.startswith("outer"):  # the runs of one block part, and each keeps a copy
                values = values.repeat_interleave(weights // packing.outer_group, dim=1)
            each = width // values.shape[1]
            values = values.unflatten(1, (len(view.columns), -1))[:, view.columns].flatten(1)
            values = values[:, columns.start // each : columns.stop // each]
        tensors[field] = values
    return tensors


class _DummyFormat(Unquantized):
    """For dummy weights: plans every matrix in the file's commonest type."""

    granule = GgufFormat.granule

    def __init__(self, checkpoint: Checkpoint, config: dict[str, Any]) -> None:
        super().__init__(checkpoint)
        types = {kind.name: each.packing for kind, each in BLOCK_TYPES.items()}
        self._packing = types.get(config.get("commonest_type", ""))

    def plan(self, part: Part) -> Packing:
        plain, packing = super().plan(part), self._packing
        if not packing or part.role == "router":
            return plain
        fits = part.inputs % (packing.outer_group or packing.block[1]) == 0
        return packing if fits else plain
