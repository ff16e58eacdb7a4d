"""Reads quantised checkpoints.

The config says how a module would be quantised, but the tensors say whether it is: exclusion lists
are often incomplete.
"""

import math

import torch

from core.errors import StartupError
from core.weights import Checkpoint, Packing, Part, Unquantized, Weight, WeightFormat, Window
from core_quant_fp import stacked
from core_quant_fp.dialects import Config, parse
from core_quant_fp.recipes import MXFP4
from core_quant_fp.schemes import Scheme

_BYTES = (torch.uint8, torch.float8_e8m0fnu)


def _code_dtype(packing: Packing) -> torch.dtype:
    return torch.float8_e4m3fn if packing.element == "e4m3fn" else torch.uint8


class QuantizedCheckpoint(WeightFormat):
    """The format of a checkpoint that has a quantization_config."""

    quantized = True

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        self.checkpoint = checkpoint
        self._rules = parse(config)
        self._plain = Unquantized(checkpoint)
        sides = (side for each in self._rules.schemes() for side in each.packing.block if side)
        self.granule = math.lcm(self.granule, *sides)

    def plan(self, part: Part) -> Packing:
        if stacked.holds(self.checkpoint, part):
            stacked.expect(self.checkpoint, part)
            return MXFP4
        names = [part.module, part.tensor] if part.slab else [part.module]
        scheme = self._rules.scheme([a for name in names for a in self.checkpoint.aliases(name)])
        if self.checkpoint.synthetic:
            return scheme.packing if scheme and part.role == "linear" else self._plain.plan(part)
        codes = self._find(part, "weight_packed", "weight")
        dtype = self.checkpoint.describe(codes)[0] if codes else None
        if not codes or not dtype or (dtype.is_floating_point and dtype.itemsize > 1):
            return self._plain.plan(part)

        candidates = [
            s for s in (scheme, *self._rules.schemes()) if s and _code_dtype(s.packing) == dtype
        ]
        if not candidates:
            raise StartupError(
                f"{codes} is stored as {dtype}, which its quantization_config does not account "
                "for. Use the checkpoint's own config.json."
            )
        packing = candidates[0].packing
        self.checkpoint.expect(codes, packing.data_shape(part.outputs, part.inputs))
        self._expect_scales(part, codes, candidates[0])
        if packing.activations and packing.activations.scale == "static":
            self.checkpoint.expect(f"{part.module}.input_scale", (), (1,))
        return packing

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        if not packing.scale:
            return self._plain.read(part, packing, window)
        if stacked.holds(self.checkpoint, part):
            return stacked.read(self.checkpoint, part, packing, window)
        codes, scales = self._find(part, "weight_packed", "weight"), self._scale_name(part)
        assert codes
        assert scales
        (height, width), rows, columns = packing.block, window.rows, window.columns
        spans = [_blocks(rows, height), _blocks(columns, width) if width else slice(None)]
        per_tensor = math.prod(self.checkpoint.describe(scales)[1]) == 1
        stored = self.checkpoint.read(scales, *([] if per_tensor else spans))
        stored = stored.view(torch.uint8) if packing.scale == "e8m0" else _as_float32(stored)
        stored = stored[:, None] if stored.dim() == 1 else stored
        data = slice(columns.start * packing.bits // 8, -(-columns.stop * packing.bits // 8))
        static = packing.activations and packing.activations.scale == "static"
        return Weight(
            packing,
            *window.shape,
            data=self.checkpoint.read(codes, rows, data).view(torch.uint8),
            scales=stored.to(packing.scale_dtype)
            .expand(packing.scale_shape(*window.shape))
            .contiguous(),
            input_scale=self.checkpoint.read(f"{part.module}.input_scale").item() if static else 1,
        )

    def _expect_scales(self, part: Part, codes: str, scheme: Scheme) -> None:
        name, packing = self._scale_name(part), scheme.packing
        if not name:
            raise StartupError(
                f"{codes} is quantised, but has no {part.module}.weight_scale or weight_scale_inv "
                "beside it. The checkpoint is incomplete: download it again."
            )
        shapes: list[tuple[int, ...]] = [packing.scale_shape(part.outputs, part.inputs)]
        if packing.block == (1, 0):
            kinds = {"channel": [*shapes, (part.outputs,)], "tensor": [(), (1,)]}
            shapes = kinds[scheme.per] if scheme.per else [*kinds["channel"], *kinds["tensor"]]
        dtype = self.checkpoint.expect(name, *shapes)
        if packing.scale == "e8m0" and dtype not in _BYTES:
            raise StartupError(f"{name} is stored as {dtype}, but MXFP4 scales are bytes.")

    def _scale_name(self, part: Part) -> str | None:
        return self._find(part, "weight_scale_inv", "weight_scale")

    def _find(self, part: Part, *suffixes: str) -> str | None:
        names = (f"{part.module}.{suffix}" for suffix in suffixes)
        return next((name for name in names if name in self.checkpoint), None)


def _blocks(span: slice, size: int) -> slice:
    return slice(span.start // size, -(-span.stop // size))


def _as_float32(scales: torch.Tensor) -> torch.Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype in _BYTES else scales).float()
