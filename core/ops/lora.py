"""The op that adds each token's own LoRA update to the result of a projection."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core.ops.op import Samples, Spec, op


class LoraSpec(Spec, frozen=True):
    """The spec of `lora`."""

    inputs: int
    sections: tuple[int, ...]
    """The widths of the outputs of each module that the projection fuses, such as q, k and v."""
    rank: int
    """The highest rank that a slot can hold."""
    weight_dtype: str
    matrices: int = 1
    """How many matrices the layer has: one, or one for each head or each expert."""
    top_k: int = 0
    """If it is set, a token chooses this many of the matrices, and the call has `ids`."""


class LoraWeight(NamedTuple):
    """One projection's low-rank factors, for the adapter in every slot."""

    a: Tensor  # [slots, matrices, sections, rank, inputs]
    b: Tensor  # [slots, matrices, rank, outputs], with the adapter's scale multiplied in
    ranks: Tensor  # [slots, matrices, sections], int32; the rows of a and b past these are unused
    bounds: Tensor  # [sections + 1], int32: the first output of each section, and then the end
    sections: tuple[int, ...]


def _try_lora(lora: Any, spec: LoraSpec, samples: Samples) -> Iterator[Tensor]:
    count, outputs = min(spec.matrices, 3), sum(spec.sections)
    shape, kind = (3, count, len(spec.sections)), spec.weight_dtype
    ranks = samples.integers(spec.rank + 1, *shape)
    ranks[0], ranks[1, 0, 0] = spec.rank, 0
    weight = LoraWeight(
        samples.normal(*shape, spec.rank, spec.inputs, std=spec.inputs**-0.5, dtype=kind),
        samples.normal(3, count, spec.rank, outputs, std=spec.rank**-0.5, dtype=kind),
        ranks,
        samples.tensor([0, *accumulate(spec.sections)]),
        spec.sections,
    )
    width = min(spec.top_k, 2) or count
    for tokens in samples.token_counts(1, 37):
        slots = samples.integers(4, tokens) - 1
        slots[: tokens // 2 + 1] = 0  # a prompt, and then decodes
        out, x = (samples.normal(tokens, width, size) for size in (outputs, spec.inputs))
        ids = samples.integers(count + 1, tokens, width) if spec.top_k else None
        if ids is not None:
            places = samples.normal(ids.numel(), dtype="float32").argsort().view_as(ids).int()
            lora(out, x, weight, slots, ids, places)
        lora(out, x[:, :1].expand_as(x) if spec.top_k else x, weight, slots, ids)
        yield out


@op(LoraSpec, _try_lora, tolerance=3e-5, capturable=False)
def lora(
    out: Tensor,
    x: Tensor,
    weight: LoraWeight,
    slots: Tensor,
    ids: Tensor | None = None,
    places: Tensor | None = None,
) -> None:
    """Add x [tokens, n, inputs] times the factors in each token's slot to out [tokens, n, outputs].

    A token whose slot is -1 is left as it is. A token's row j takes matrix j, or else matrix
    `ids[token, j]`, where an id past the last means none. With `places`, x and out are contiguous,
    and that row lies at `places[token, j]` of their first two dimensions, flattened.
    """
    (tokens, n, _), count = out.shape, weight.ranks.shape[1]
    rows = torch.arange(tokens * n, device=out.device).view(tokens, n)
    matrices = rows % n if ids is None else ids
    keys = (slots[:, None] * count + matrices).where(matrices < count, -1)
    for key in keys[keys >= 0].unique().tolist():
        own, (slot, matrix) = (rows if places is None else places)[keys == key], divmod(key, count)
        at = (own // n, own % n)
        for section, (start, stop) in enumerate(pairwise(weight.bounds.tolist())):
            rank = int(weight.ranks[slot, matrix, section])
            low = x[at].float() @ weight.a[slot, matrix, section, :rank].float().T
            update = low @ weight.b[slot, matrix, :rank, start:stop].float()
            out[*at, start:stop] = (out[*at, start:stop] + update).to(out.dtype)
