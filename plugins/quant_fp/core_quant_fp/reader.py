"""Reads quantised checkpoints.

The config says how a module would be quantised, but the tensors say whether it is: exclusion lists
are often incomplete.
"""

import math

import torch

from core.errors import StartupError
from core.weights import Checkpoint, Packing, Part, Unquantized, Weight, WeightFormat, Window
from core_quant_fp import stacked
from core_quant_fp.dialects import parse
from core_quant_fp.recipes import MXFP4
from core_quant_fp.schemes import INTEGERS, Config, Scheme

_BYTES = (torch.uint8, torch.float8_e8m0fnu)
_SCALE_DTYPES = {"e8m0": _BYTES, "e4m3fn": (torch.float8_e4m3fn, torch.uint8)}
_CODES = ("weight_packed", "weight")
_SCALES = ("weight_scale_inv", "weight_scale", "scale")
_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
"""ModelOpt's is a factor, and compressed-tensors' a divisor."""


def _holds(dtype: torch.dtype, packing: Packing) -> bool:
    """Whether codes of that packing may be stored in that dtype."""
    if packing.element == "e4m3fn":
        return dtype == torch.float8_e4m3fn
    return dtype in (torch.uint8, torch.int8) and not packing.integer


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
        scheme = self._rules.scheme(self.checkpoint, part)
        codes = self._find(part, *_CODES)
        dtype = self.checkpoint.describe(codes)[0] if codes else None
        if scheme is INTEGERS and (self.checkpoint.synthetic or dtype in (torch.int32, torch.int8)):
            raise StartupError(
                f"{part.module} is quantised to integers. Install the core-llm-quant-int wheel."
            )
        if self.checkpoint.synthetic:
            return scheme.packing if scheme else self._plain.plan(part)
        stack = not codes and part.tensor in self.checkpoint
        if stack and self.checkpoint.describe(part.tensor)[0].itemsize == 1:
            raise StartupError(
                f"{part.tensor} holds all of a layer's quantised experts, which Core reads only in "
                "gpt-oss's MXFP4 layout. Use a checkpoint with a tensor for each expert."
            )
        if not codes or not dtype or (dtype.is_floating_point and dtype.itemsize > 1):
            return self._plain.plan(part)

        if not scheme or not _holds(dtype, scheme.packing):
            scheme = self._unlisted_scheme(part, codes)
        packing = scheme.packing
        self.checkpoint.expect(codes, packing.data_shape(part.outputs, part.inputs))
        self._expect_scales(part, codes, scheme)
        if packing.outer:
            self.checkpoint.expect(self._require(part, codes, *_GLOBAL_SCALES), (), (1,))
        if packing.activations and packing.activations.scale == "static":
            self.checkpoint.expect(f"{part.module}.input_scale", (), (1,))
        elif unused := self._find(part, "input_scale", "input_global_scale"):
            self.checkpoint.expect(unused, self.checkpoint.describe(unused)[1])
        if smoothing := self._find(part, "pre_quant_scale"):
            raise StartupError(
                f"{smoothing} rescales its layer's input, which Core does not do. Use a "
                "checkpoint that was quantised without AWQ or SmoothQuant."
            )
        return packing

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        if not packing.scale:
            return self._plain.read(part, packing, window)
        if stacked.holds(self.checkpoint, part):
            return stacked.read(self.checkpoint, part, packing, window)
        codes, columns = self._find(part, *_CODES), window.columns
        assert codes
        data = slice(columns.start * packing.bits // 8, -(-columns.stop * packing.bits // 8))
        static = packing.activations and packing.activations.scale == "static"
        outer = (
            torch.full((window.shape[0], 1), self._global_scale(part)) if packing.outer else None
        )
        return Weight(
            packing,
            *window.shape,
            data=self.checkpoint.read(codes, window.rows, data).view(torch.uint8),
            scales=self._read_scales(part, packing, window),
            input_scale=self.checkpoint.read(f"{part.module}.input_scale").item() if static else 1,
            outer_scales=outer,
        )

    def _unlisted_scheme(self, part: Part, codes: str) -> Scheme:
        """Of the config's schemes, the one that a module's tensors fit best."""
        dtype = self.checkpoint.describe(codes)[0]
        candidates = [each for each in self._rules.schemes() if _holds(dtype, each.packing)]
        if not candidates:
            raise StartupError(
                f"{codes} is stored as {dtype}, which its quantization_config does not account "
                "for. Use the checkpoint's own config.json."
            )
        shape = self.checkpoint.describe(self._require(part, codes, *_SCALES))[1]
        return max(candidates, key=lambda each: shape in _scale_shapes(part, each))

    def _expect_scales(self, part: Part, codes: str, scheme: Scheme) -> None:
        name, kind = self._require(part, codes, *_SCALES), str(scheme.packing.scale)
        shapes = _scale_shapes(part, scheme)
        if len(self.checkpoint.describe(name)[1]) == 4:  # ModelOpt's blocks
            rows, columns = scheme.packing.scale_shape(part.outputs, part.inputs)
            shapes = [(rows, 1, columns, 1)]
        dtype = self.checkpoint.expect(name, *shapes)
        if dtype not in _SCALE_DTYPES.get(kind, (dtype,)):
            raise StartupError(
                f"{name} is stored as {dtype}, but its format's scales are {kind}, in a byte. "
                "Use the checkpoint's own config.json."
            )

    def _read_scales(self, part: Part, packing: Packing, window: Window) -> torch.Tensor:
        name, (height, width) = self._find(part, *_SCALES), packing.block
        assert name
        shape = self.checkpoint.describe(name)[1]
        spans = _blocks(window.rows, height), _blocks(window.columns, width) if width else slice(1)
        if math.prod(shape) == 1:
            stored = self.checkpoint.read(name).view(1, 1)
        elif len(shape) == 2:
            stored = self.checkpoint.read(name, *spans)
        else:
            stored = self.checkpoint.read(name).view(shape[0], -1)[spans]
        if packing.scale in _SCALE_DTYPES:
            stored = stored.view(packing.scale_dtype)
        elif stored.dtype in _BYTES:
            stored = stored.view(torch.float8_e8m0fnu).float()
        return (
            stored.to(packing.scale_dtype).expand(packing.scale_shape(*window.shape)).contiguous()
        )

    def _global_scale(self, part: Part) -> float:
        name = self._find(part, *_GLOBAL_SCALES)
        assert name
        value, divides = self.checkpoint.read(name).item(), name.endswith("global_scale")
        if not 0 <= value < math.inf or (divides and not value):
            raise StartupError(f"{name} is {value}. The checkpoint is damaged: download it again.")
        return 1 / value if divides else value

    def _require(self, part: Part, codes: str, *suffixes: str) -> str:
        if name := self._find(part, *suffixes):
            return name
        raise StartupError(
            f"{codes} is quantised, but has no {' or '.join(suffixes)} beside it. The checkpoint "
            "is incomplete: download it again."
        )

    def _find(self, part: Part, *suffixes: str) -> str | None:
        names = (f"{part.module}.{suffix}" for suffix in suffixes)
        return next((name for name in names if name in self.checkpoint), None)


def _scale_shapes(part: Part, scheme: Scheme) -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = [scheme.packing.scale_shape(part.outputs, part.inputs)]
    if scheme.packing.block != (1, 0):
        return shapes
    kinds = {"channel": [*shapes, (part.outputs,)], "tensor": [(), (1,)]}
    return kinds[scheme.per] if scheme.per else [*kinds["channel"], *kinds["tensor"]]


def _blocks(span: slice, size: int) -> slice:
    return slice(span.start // size, -(-span.stop // size))
