"""What the readers of integer checkpoints share.

The config says how a module would be quantised, but the tensors say whether it is: exclusion lists
are often incomplete.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from core.errors import StartupError, summarize
from core.weights import (
    Activations,
    Checkpoint,
    ModuleRules,
    Packing,
    Part,
    Unquantized,
    Weight,
    WeightFormat,
    Window,
    pack_bits,
    unpack_bits,
)

Config = Mapping[str, Any]

_SCALE_TYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Scheme:
    """How a quantization_config says that a module is stored."""

    bits: int
    group: int
    """How many of a row's inputs share a scale. 0 is all of them."""
    symmetric: bool
    act_order: bool = False
    """Whether a group's inputs are scattered, and a tensor names each input's group."""
    activations: Activations | None = None

    def groups(self, part: Part) -> int:
        return -(-part.inputs // self.group) if self.group else 1


def unsupported(found: str) -> NoReturn:
    raise StartupError(
        f"The checkpoint's quantization_config has {found}, which Core cannot read. Use another "
        "quantisation of the model, or the full-precision one with -q."
    )


def group_size(stated: Any) -> int:
    """A config's group size, where -1 and null mean a whole row."""
    if stated is None or stated == -1:
        return 0
    if type(stated) is not int or stated < 1:
        unsupported(f"groups of {stated!r}")
    return stated


def words(count: int, bits: int) -> int:
    """How many int32 words that many codes take."""
    return -(-count * bits // 32)


def word_span(codes: slice, bits: int) -> tuple[slice, slice]:
    """The words that hold those codes, and where the codes' bytes lie within these words."""
    first, end = codes.start * bits // 8, -(-codes.stop * bits // 8)
    return slice(first // 4, -(-end // 4)), slice(first % 4, first % 4 + end - first)


def as_bytes(packed: Tensor) -> Tensor:
    """Rows of int32 words as rows of bytes, which is how `pack_bits` would have left the codes."""
    rows, count = packed.shape
    return (
        packed.clone(memory_format=torch.contiguous_format)
        .view(-1)
        .view(torch.uint8)
        .view(rows, 4 * count)
    )


def group_span(packing: Packing, window: Window) -> slice:
    group, columns = packing.block[1], window.columns
    return slice(columns.start // group, -(-columns.stop // group)) if group else slice(0, 1)


class IntegerCheckpoint(WeightFormat):
    """The base of the formats whose modules have integer codes, scales and perhaps zero points."""

    quantized = True
    group_index = ""
    """The name, within a module, of the tensor that gives each input's group."""

    def __init__(
        self, checkpoint: Checkpoint, config: Config, rest: WeightFormat | None = None
    ) -> None:
        """`rest` reads the modules that are not integers. By default they are unquantised."""
        self.checkpoint, self._rest = checkpoint, rest or Unquantized(checkpoint)
        try:
            self._rules = self.parse(config)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise StartupError(
                f"The quantization_config is not as {config['quant_method']} writes it "
                f"({summarize(error)}). Use the checkpoint's own config.json."
            ) from None
        groups = (each.group for each in self._rules.schemes() if each.group)
        self.granule = math.lcm(self._rest.granule, *groups)

    @abstractmethod
    def parse(self, config: Config) -> ModuleRules[Scheme]:
        """Read the quantization_config. A malformed one may raise any of Python's usual errors."""

    @abstractmethod
    def holds(self, part: Part) -> bool:
        """Whether the checkpoint has integer codes for the part."""

    @abstractmethod
    def expect(self, part: Part, scheme: Scheme) -> tuple[Scheme, str]:
        """Check the part's tensors. Return the scheme that they have, and the scales' name."""

    @abstractmethod
    def read_stored(self, part: Part, packing: Packing, window: Window) -> Weight:
        """Read a window that is not empty, with its columns in the order of the inputs."""

    def synthetic_scales(self, part: Part) -> torch.dtype:
        """The dtype that scales would have, when there are no files to ask."""
        return torch.float16

    def plan(self, part: Part) -> Packing:
        scheme = self._rules.scheme(self.checkpoint, part)
        if self.checkpoint.synthetic:
            if not scheme:
                return self._rest.plan(part)
            return _packing(part, scheme, self.synthetic_scales(part))
        if not self._rules.schemes() or not self.holds(part):
            return self._rest.plan(part)

        scheme, scales = self.expect(part, scheme or self._rules.schemes()[0])
        dtype = self.checkpoint.describe(scales)[0]
        if dtype not in _SCALE_TYPES:
            raise StartupError(
                f"{scales} is stored as {dtype}, but should be a 16- or 32-bit float."
            )
        return _packing(part, replace(scheme, act_order=self._is_scattered(part, scheme)), dtype)

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        if not packing.integer:
            return self._rest.read(part, packing, window)
        if not all(window.shape):
            weight = Weight.empty(packing, *window.shape)
        elif packing.permuted:
            weight = self._read_sorted(part, packing, window)
        else:
            weight = self.read_stored(part, packing, window)
        if packing.activations and packing.activations.scale == "static":
            scale = self.checkpoint.read(f"{part.module}.input_scale").item()
            weight = replace(weight, input_scale=scale)
        return weight

    def _read_sorted(self, part: Part, packing: Packing, window: Window) -> Weight:
        weight, order = self.read_stored(part, packing, window), self.column_order(part)
        assert order is not None
        codes = unpack_bits(weight.data, packing.bits, part.inputs)[:, order]
        return replace(weight, data=pack_bits(codes, packing.bits), order=order[None])

    def column_order(self, part: Part) -> Tensor | None:
        if self.checkpoint.synthetic:
            return None
        return self.checkpoint.read(f"{part.module}.{self.group_index}").argsort(stable=True).int()

    def expect_words(self, name: str, shape: tuple[int, int]) -> None:
        if (dtype := self.checkpoint.expect(name, shape)) != torch.int32:
            raise StartupError(
                f"{name} is packed into {dtype}, and Core reads only int32. Use another "
                "quantisation of the model."
            )

    def ignore(self, part: Part, *suffixes: str) -> None:
        """Accept those of the module's tensors, if it has them, as ones that need no reading."""
        for name in (f"{part.module}.{suffix}" for suffix in suffixes):
            if name in self.checkpoint:
                self.checkpoint.expect(name, self.checkpoint.describe(name)[1])

    def _is_scattered(self, part: Part, scheme: Scheme) -> bool:
        """Check the part's group index, and say whether its columns need sorting."""
        name = f"{part.module}.{self.group_index}"
        if scheme.groups(part) == 1 or not (scheme.act_order or name in self.checkpoint):
            self.ignore(part, self.group_index)
            return False
        self.checkpoint.expect(name, (part.inputs,))
        index, in_order = (
            self.checkpoint.read(name).long(),
            torch.arange(part.inputs) // scheme.group,
        )
        if not scheme.act_order and (index.equal(in_order) or (index == -1).all()):  # -1 is unset
            return False
        if not index.sort().values.equal(in_order):
            raise StartupError(
                f"{name} does not put {scheme.group} inputs in each group, as the config implies. "
                "The checkpoint is damaged, or config.json belongs to other weights."
            )
        return True


def _packing(part: Part, scheme: Scheme, scales: torch.dtype) -> Packing:
    scale: Any = str(scales).removeprefix("torch.")
    grouped = scheme.groups(part) > 1
    return Packing(
        f"int{scheme.bits}" if scheme.symmetric else f"uint{scheme.bits}",
        scale,
        (1, scheme.group if grouped else 0),
        scheme.activations,
        offset=None if scheme.symmetric else "zero_point",
        permuted=grouped and scheme.act_order,
    )
