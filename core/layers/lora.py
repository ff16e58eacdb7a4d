"""The room that layers keep for LoRA adapters, and the part of an adapter that each rank holds.

Every adapted layer has the same slots, and each slot holds one adapter. An adapter's factors are
cut as the layer's own weight is: B by its outputs, and A by its inputs. So a row-parallel layer
adds its update before its all-reduce, and adapters need no collective of their own.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from core import ops
from core.ops.linear import dequantized
from core.parallel import Share
from core.platforms import Platform
from core.weights import Part, Quantized

if TYPE_CHECKING:
    from core.layers.layer import Context


class Factors(NamedTuple):
    """A low-rank update, which is (x A^T) B. B includes the adapter's scale."""

    a: Tensor  # [..., rank, inputs]
    b: Tensor  # [..., rank, outputs]


class FindFactors(Protocol):
    """A function that looks up an adapter's update of a module, and checks its shape."""

    def __call__(self, module: str, outputs: int, inputs: int, stack: int = 1) -> Factors | None:
        """Return fp32 factors for each of the module's `stack` matrices, if the adapter has any."""


class LoraShard(NamedTuple):
    """One adapter's contents for one slot of a `LoraLayer`, on the host, up to its own rank."""

    a: Tensor
    b: Tensor
    ranks: Tensor


class LoraLayers(list["LoraLayer"]):
    """All the adapted layers of a model, and the adapters of the rows that it is running."""

    slots: Tensor | None = None
    """Each row's slot, or -1 for the base model. It is None while a drafter runs the layers."""
    _allocated = False

    def __init__(self, allowed: bool = True) -> None:
        """A model in which adapters are not `allowed`, such as a drafter, keeps no room."""
        self.allowed = allowed

    def allocate(self, platform: Platform) -> None:
        """Allocate every layer's slots, empty, unless that is done already."""
        for layer in () if self._allocated else self:
            layer.allocate(platform)
        self._allocated = True


def adapts(context: "Context", *modules: str) -> bool:
    """Whether the settings ask for room for adapters in a layer that has any of these names."""
    settings = context.platform.settings
    names = {module.rpartition(".")[2] for module in modules}
    wanted = settings.lora_target_modules
    enabled = settings.enable_lora and context.lora.allowed
    return enabled and (not wanted or not names.isdisjoint(wanted))


class LoraLayer:
    """The slots of one projection. A subclass says where its factors are in an adapter."""

    def __init__(
        self,
        context: "Context",
        inputs: int,
        sections: Sequence[int],
        *,
        dtype: str | None = None,
        matrices: int = 1,
        top_k: int = 0,
    ) -> None:
        settings, self._layers = context.platform.settings, context.lora
        stored: str = settings.lora_dtype
        if stored == "auto":
            narrowed = context.dtype == "float32" and settings.dtype != "float32"
            stored = "float16" if narrowed else context.dtype
        rank, self._dtype = settings.max_lora_rank, getattr(torch, stored)
        self.spec = ops.LoraSpec(
            dtype or context.dtype, inputs, tuple(sections), rank, stored, matrices, top_k
        )
        self._site = context.site(ops.lora, self.spec)
        self._a_shape = (settings.max_loras, matrices, len(sections), rank, inputs)
        self._b_shape = (settings.max_loras, matrices, rank, sum(sections))
        self._layers.append(self)

    @property
    def nbytes(self) -> int:
        return (math.prod(self._a_shape) + math.prod(self._b_shape)) * self._dtype.itemsize

    def allocate(self, platform: Platform) -> None:
        sections = self.spec.sections
        self._a, b = (platform.zeros(each, self._dtype) for each in (self._a_shape, self._b_shape))
        ranks = platform.zeros(self._a_shape[:3], torch.int32)
        bounds = torch.tensor([0, *accumulate(sections)], dtype=torch.int32).to(platform.device)
        self.weight = ops.LoraWeight(self._a, b, ranks, bounds, sections)

    def factors(self, find: FindFactors) -> Iterable[tuple[int, int, Factors]]:
        """Yield this rank's share of an adapter's updates, each after its matrix and section."""
        raise NotImplementedError

    def shard(self, find: FindFactors) -> LoraShard | None:
        """Lay an adapter's updates out as a slot has them. Returns None if it has none here."""
        if not (found := list(self.factors(find))):
            return None
        _, matrices, sections, _, inputs = self._a_shape
        rank = max(len(factors.a) for _, _, factors in found)
        shard = LoraShard(
            torch.zeros(matrices, sections, rank, inputs, dtype=self._dtype),
            torch.zeros(matrices, rank, self._b_shape[-1], dtype=self._dtype),
            torch.zeros(matrices, sections, dtype=torch.int32),
        )
        for matrix, section, (a, b) in found:
            shard.a[matrix, section, : len(a)] = a
            shard.b[matrix].split(list(self.spec.sections), 1)[section][: len(b)] = b
            shard.ranks[matrix, section] = len(a)
        return shard

    def fill(self, slot: int, shard: LoraShard | None) -> None:
        """Copy an adapter into a slot. No tensor moves, so captured steps stay valid."""
        if shard is None:
            self.weight.ranks[slot].zero_()
            return
        rank = shard.b.shape[1]
        self._a[slot, :, :, :rank].copy_(shard.a)
        self.weight.b[slot, :, :rank].copy_(shard.b)
        self.weight.ranks[slot].copy_(shard.ranks)

    def add(
        self, out: Tensor, x: Tensor, ids: Tensor | None = None, places: Tensor | None = None
    ) -> None:
        """Add each token's update to `out`. The arguments are those of the `lora` op."""
        if (slots := self._layers.slots) is not None:
            self._site.run(out, x.to(out.dtype), self.weight, slots[: len(x)], ids, places)


class LinearLora(LoraLayer):
    """The slots of a `Linear`, with a section for each module that it fuses."""

    def __init__(self, context: "Context", parts: Sequence[Part], dtype: str) -> None:
        self._sections = [list(run) for _, run in groupby(parts, lambda part: part.module)]
        widths = [sum(part.rows.width for part in run) for run in self._sections]
        super().__init__(context, parts[0].columns.width, widths, dtype=dtype)

    def factors(self, find: FindFactors) -> Iterator[tuple[int, int, Factors]]:
        for section, parts in enumerate(self._sections):
            if whole := _find_matrix(find, parts[0]):
                b = torch.cat([_share(whole.b, part.rows) for part in parts], -1)
                yield 0, section, Factors(_share(whole.a, parts[0].columns), b)

    def __call__(self, out: Tensor, x: Tensor | Quantized) -> Tensor:
        x = dequantized(x)
        self.add(out.view(-1, 1, out.shape[-1]), x.reshape(-1, 1, x.shape[-1]))
        return out


class EmbeddingLora(LoraLayer):
    """The slots of an `Embedding`, which every rank holds whole.

    A token's column of A is looked up, so the op is given that as its input, and the identity as A.
    """

    def __init__(self, context: "Context", part: Part) -> None:
        super().__init__(context, context.platform.settings.max_lora_rank, [part.inputs])
        self._part, self._a_shape = part, (*self._a_shape[:-1], part.outputs)

    def allocate(self, platform: Platform) -> None:
        super().allocate(platform)
        identity = torch.eye(self.spec.rank, dtype=self._dtype).repeat(len(self._a), 1, 1, 1, 1)
        self.weight = self.weight._replace(a=identity.to(platform.device))

    def factors(self, find: FindFactors) -> Iterator[tuple[int, int, Factors]]:
        if found := find(self._part.module, self._part.inputs, self._part.outputs):
            yield 0, 0, Factors(found.a[0], found.b[0])

    def __call__(self, out: Tensor, ids: Tensor) -> Tensor:
        if (slots := self._layers.slots) is not None:
            low = self._a[:, 0, 0].mT[slots[: ids.numel()], ids.flatten()]
            self.add(out.view(-1, 1, out.shape[-1]), low.contiguous()[:, None])
        return out


class ExpansionLora(LoraLayer):
    """The slots of the key half or the value half of MLA's expansion, with a matrix for each head.

    Attention is in absorbed form, so the key half is applied to the queries, transposed.
    """

    def __init__(
        self, context: "Context", part: Part, key_dim: int, value_dim: int, *, keys: bool
    ) -> None:
        self._part, self._dims, self._keys = part, [key_dim, value_dim], keys
        inputs, outputs = (key_dim, part.inputs) if keys else (part.inputs, value_dim)
        heads = part.rows.width // (key_dim + value_dim)
        super().__init__(context, inputs, [outputs], matrices=heads)

    def factors(self, find: FindFactors) -> Iterator[tuple[int, int, Factors]]:
        if not (whole := _find_matrix(find, self._part)):
            return
        for head, b in enumerate(_share(whole.b, self._part.rows).split(sum(self._dims), 1)):
            keys, values = b.split(self._dims, 1)
            yield head, 0, Factors(keys, whole.a) if self._keys else Factors(whole.a, values)


class ExpertsLora(LoraLayer):
    """The slots of the experts' gate and up projections, or of their down projections.

    An adapter has an update for each expert's module, or one for the parameter that stacks them.
    """

    def __init__(
        self,
        context: "Context",
        parts: Sequence[Part],
        parameter: str,
        *,
        count: int,
        local: Share,
        top_k: int,
    ) -> None:
        """`parts` are those of the `local` experts, which are some of `count`."""
        self._parts, self._parameter, self._count, self._local = parts, parameter, count, local
        sections = [parts[0].rows.width] * (len(parts) // local.width)
        inputs = parts[0].columns.width
        super().__init__(context, inputs, sections, matrices=local.width, top_k=top_k)

    def factors(self, find: FindFactors) -> Iterator[tuple[int, int, Factors]]:
        sections, first = len(self.spec.sections), self._parts[0]
        stacked = find(self._parameter, sections * first.outputs, first.inputs, self._count)
        for index, part in enumerate(self._parts[: sections * len(self._local)]):
            matrix, section = divmod(index, sections)
            if stacked:
                a, b = (each[self._local.start + matrix] for each in stacked)
                b = b[:, section::sections] if part.interleaved else b.chunk(sections, 1)[section]
            elif own := find(part.module, part.outputs, part.inputs):
                a, b = own.a[0], own.b[0]
            else:
                continue
            yield matrix, section, Factors(_share(a, part.columns), _share(b, part.rows))

    def __call__(self, out: Tensor, x: Tensor, ids: Tensor, places: Tensor | None) -> None:
        """Takes the arguments of the `experts` op's `adapt`."""
        rows = x.unflatten(0, (len(ids), -1)).expand(*ids.shape, -1)
        self.add(out.view(*ids.shape, -1), rows, ids, places)


def _find_matrix(find: FindFactors, part: Part) -> Factors | None:
    """The update of a whole part. The model may store that part as a section of one module."""
    if found := find(part.module, part.outputs, part.inputs):
        return Factors(found.a[0], found.b[0])
    module, outputs = part.tensor.removesuffix(".weight"), part.outputs * part.section[1]
    if part.slab and (found := find(module, outputs, part.inputs)):
        return Factors(found.a[0], found.b[0][:, part.stored_outputs(slice(0, part.outputs))])
    return None


def _share(factor: Tensor, share: Share) -> Tensor:
    """This rank's columns of a factor, padded with zeros as the layer's weight is."""
    return pad(factor[:, share.span], (0, share.width - len(share)))
