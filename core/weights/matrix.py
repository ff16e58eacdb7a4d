"""Fuses a layer's parts into the one weight that a kernel reads, in its device's encoding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from msgspec import structs

from core.errors import StartupError
from core.weights import permuted
from core.weights.formats import Part, WeightFormat, Window
from core.weights.minifloat import pack_bits, unpack_bits
from core.weights.packing import Packing, Weight

AllReduceMax = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Capabilities:
    """The quantised formats that a platform's hardware supports."""

    fp8: str = "e4m3fn"
    """Its fp8 encoding, for weights, activations and the cache: `e4m3fn` or `e4m3fnuz`."""
    activations: frozenset[str] = frozenset()
    """The elements that its matrix units multiply. A format's activations are quantised if both
    they and its weights are among these; otherwise it is weight-only."""
    int8_inputs: bool = False
    """Whether a kernel for integer or e2m1 weights may itself round its input to int8."""

    def rounds_input(self, packing: Packing) -> bool:
        return self.int8_inputs and (packing.integer or packing.element == "e2m1")

    def element(self, name: str) -> str:
        return self.fp8 if name == "e4m3fn" else name


@dataclass(frozen=True)
class Matrix:
    """The plan of one weight: the parts that it fuses, and its packing on the device."""

    parts: tuple[tuple[Part, Packing], ...]
    """Each part, with its packing in the checkpoint."""
    packing: Packing

    @property
    def outputs(self) -> int:
        return sum(part.rows.width for part, _ in self.parts)

    @property
    def inputs(self) -> int:
        """The number of columns, which for a shard of a permuted matrix exceeds its inputs."""
        part, stored = self.parts[0]
        if stored.permuted and part.columns.grid:
            return permuted.shard_width(stored, part.inputs, part.columns.width)
        return part.columns.width

    @property
    def nbytes(self) -> int:
        return self.packing.nbytes(self.outputs, self.inputs)

    def load(self, format: WeightFormat, widest: AllReduceMax, stack: int = 1) -> Weight:
        """Read and fuse the parts. Only one of them is in memory at a time, besides the result."""
        (first, packing), shape = self.parts[0], (self.outputs // stack, self.inputs)
        if (packing, (first.outputs, first.inputs)) == (self.packing, shape) and (
            len(self.parts) == 1 and Window.of(first).shape == shape
        ):
            return format.read(first, packing, Window.of(first))

        fused = Weight.empty(self.packing, *shape, stack)
        if any(Window.of(part).shape != (part.rows.width, self.inputs) for part, _ in self.parts):
            _clear(fused)
        row, input_scales = 0, []
        for part, packing in self.parts:
            wanted = Window(
                part.rows.span, part.columns.span, widest if part.columns.grid else None
            )
            window = wanted.aligned(part, packing)
            weight = format.read(part, packing, window)
            if (packing.element, self.packing.element) == ("e4m3fn", "e4m3fnuz"):
                weight = to_fnuz(weight)
            if all(wanted.shape):
                rows, columns = wanted.within(window)
                if packing.permuted and part.columns.grid:
                    weight = permuted.shard(weight, columns, self.packing, self.inputs)
                    columns = slice(0, self.inputs)
                _copy_into(fused, row, weight, rows, columns)
            input_scales.append(weight.input_scale)
            row += part.rows.width
        return replace(fused, input_scale=max(input_scales))


def _clear(weight: Weight) -> None:
    """Make every value 0, for the padding of a shard."""
    for tensor in weight.tensors().values():
        tensor.zero_()
    if weight.scales is not None and not weight.packing.integer:  # a minifloat's code 0 is 0
        weight.scales.fill_(127 if weight.packing.scale == "e8m0" else 1)


def _copy_into(fused: Weight, row: int, weight: Weight, rows: slice, columns: slice) -> None:
    """Copy codes and scales as they are. The blocks of `fused` divide those of `weight`."""
    count, new, old = rows.stop - rows.start, fused.packing, weight.packing
    data = _codes(weight, rows, columns, fused.inputs) if old.scale else weight.data[rows, columns]
    fused.data[row : row + count, : data.shape[1]] = data

    sources = weight.tensors()
    for name, target in fused.tensors().items():
        if name == "order":
            target[row // fused.outputs] = sources[name][0]
        elif name != "data":
            (height, width), (old_height, old_width) = (
                (1, each.outer_group) if name.startswith("outer") else each.block
                for each in (new, old)
            )
            tops = torch.arange(0, count, height)
            table = sources[name][(rows.start + tops) // old_height]
            if width:
                table = table[:, torch.arange(columns.start, columns.stop, width) // old_width]
            target[(row + tops) // height, : table.shape[1]] = table


def _codes(weight: Weight, rows: slice, columns: slice, width: int) -> torch.Tensor:
    """The packed codes of those rows and columns, for a matrix that is `width` wide."""
    packing = weight.packing
    padding = width - (columns.stop - columns.start) if packing.integer else 0
    if not (columns.start or columns.stop < weight.inputs or padding):
        return weight.data[rows]
    codes = unpack_bits(weight.data[rows], packing.bits, weight.inputs)[:, columns]
    if padding:  # it may share the last group's scale, and an integer's code 0 need not mean 0
        last = (columns.stop - 1) // packing.block[1] if packing.block[1] else 0
        blocks = torch.arange(rows.start, rows.stop) // packing.block[0]
        zeros = weight.zero_codes()[blocks, last, None]
        codes = torch.cat([codes, zeros.expand(-1, padding)], dim=1)
    return pack_bits(codes, packing.bits)


def to_fnuz(weight: Weight) -> Weight:
    """Convert e4m3fn to e4m3fnuz, exactly.

    A code means half as much there, so the scales double. Negative zero would be NaN, so it
    becomes zero.
    """
    assert weight.scales is not None
    # An e8m0 scale is an exponent, so adding 1 doubles it. Its byte 255 is NaN.
    is_exponent = weight.packing.scale == "e8m0"
    doubled = weight.scales.clamp(max=253) + 1 if is_exponent else weight.scales * 2
    return replace(
        weight,
        packing=structs.replace(weight.packing, element="e4m3fnuz"),
        data=weight.data.where(weight.data != 0x80, 0),
        scales=doubled,
        input_scale=weight.input_scale * 2,
    )


def plan_matrices(
    parts: Sequence[Part],
    format: WeightFormat,
    dtype: str | None,
    capabilities: Capabilities,
    stack: int = 1,
) -> list[Matrix]:
    """One matrix for each run of parts that are packed alike. `dtype` is for unquantised ones.

    The parts make up `stack` matrices, each of which may have its own order of columns.
    """
    runs: list[list[tuple[Part, Packing]]] = []
    for index, part in enumerate(parts):
        packing = format.plan(part)
        previous, before = runs[-1][-1] if runs else (part, None)
        alike = before is not None and (before == packing or not (before.scale or packing.scale))
        if alike and packing.permuted and index % (len(parts) // stack):
            alike = _same_order(format, previous, part)
            if not alike and stack > 1:
                raise StartupError(
                    f"{previous.module} and {part.module} read one input, but group its columns "
                    "differently, so they cannot be fused. Use a checkpoint without desc_act."
                )
        if not alike:
            runs.append([])
        runs[-1].append((part, packing))

    matrices = []
    for run in runs:
        if run[0][1].scale:
            packing = _for_device(_fused_packing(run), capabilities)
        else:
            stored = {packing.element for _, packing in run}
            packing = Packing(dtype or (stored.pop() if len(stored) == 1 else "float32"))
        matrices.append(Matrix(tuple(run), packing))
    return matrices


def _same_order(format: WeightFormat, first: Part, second: Part) -> bool:
    one, other = format.column_order(first), format.column_order(second)
    return one is None or other is None or torch.equal(one, other)


def _fused_packing(run: Sequence[tuple[Part, Packing]]) -> Packing:
    """Shrink the blocks until none straddles two parts, nor two of the stored blocks."""
    packing, columns = run[0][1], run[0][0].columns

    def fit(width: int) -> int:
        common = math.gcd(width, columns.grid)
        return common if width and columns.width > common else width  # else it is one block

    height, width = packing.block
    height = math.gcd(height, *(part.rows.width for part, _ in run[:-1]))
    height = math.gcd(height, *(part.rows.grid for part, _ in run))
    width = permuted.shard_group(width) if packing.permuted and columns.grid else fit(width)
    return structs.replace(packing, block=(height, width), outer_group=fit(packing.outer_group))


def _for_device(packing: Packing, capabilities: Capabilities) -> Packing:
    element, activations = capabilities.element(packing.element), packing.activations
    if activations:
        activations = structs.replace(
            activations, element=capabilities.element(activations.element)
        )
        if not {element, activations.element} <= capabilities.activations:
            activations = None
    return structs.replace(packing, element=element, activations=activations)
