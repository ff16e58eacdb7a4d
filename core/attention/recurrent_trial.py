"""The steps that a kernel with recurrent state is tried on."""

from collections.abc import Iterator
from itertools import accumulate

import torch

from core.attention.backend import AttentionBackend, Cache
from core.attention.trial import sample_prefills
from core.ops import Samples
from core.step.batch import Batch

_SLOTS = 12

# Each request is its initial slot, its token count, and the slots that some of its tokens store to.
# A backend owns the layout of a state, so a stored state is checked by a later step that reads it.
_Request = tuple[int, int, dict[int, int]]
_STEPS: tuple[tuple[_Request, ...], ...] = (
    # New prompts, one of them with two checkpoints, and one shorter than a convolution.
    ((0, 2, {1: 1}), (0, 147, {15: 2, 95: 3, 146: 4}), (0, 19, {18: 5})),
    # A decode in place, beside a further chunk and a prefix hit.
    ((1, 1, {0: 1}), (4, 66, {65: 4}), (2, 3, {2: 6})),
    # Drafts, each with a slot, of which one is the initial slot; and padding.
    ((5, 3, {0: 7, 1: 8, 2: 5}), (6, 3, {0: 9, 1: 6, 2: 10}), (0, 3, {})),
    # Decodes from every slot so far, among more padding.
    (*((slot, 1, {0: slot}) for slot in range(1, 11)), *[(0, 1, {})] * 27),
    ((4, 1, {0: 11}),),
    ((11, 1, {0: 11}),),
)


def state_steps(backend: AttentionBackend, samples: Samples) -> Iterator[tuple[Batch, Cache]]:
    """Consecutive steps over one cache, whose slots begin full of stale values."""
    dtype = getattr(torch, backend.spec.cache.dtype)
    tensors = {
        name: torch.full((_SLOTS, *shape), 9.0, dtype=dtype, device=samples.device)
        for name, shape in backend.page_shapes().items()
    }
    for tensor in tensors.values():
        tensor[0].zero_()
    cache = Cache(tensors, dict.fromkeys(tensors, 1.0))
    # A step of each size at which the kernel takes another path. The last requests are real.
    real = [(slot, 1, {0: slot}) for slot in range(1, _SLOTS)]
    sized = [(*[(0, 1, {})] * size, *real)[-size:] for size in samples.sizes]
    for requests in (*_STEPS, *sized, _STEPS[-1]):
        batch = state_batch(samples, requests)
        backend.prepare(batch)
        yield batch, cache


def state_batch(samples: Samples, requests: tuple[_Request, ...]) -> Batch:
    """A batch with all that a recurrent kernel reads. It has no use for positions or pages."""
    slots = [stores.get(token, 0) for _, count, stores in requests for token in range(count)]
    counts = [count for _, count, _ in requests]
    return Batch(
        token_ids=samples.tensor([0] * len(slots)),
        positions=samples.tensor([0] * len(slots)),
        slots=samples.tensor(slots),
        query_starts=samples.tensor([0, *accumulate(counts)]),
        context_lens=samples.tensor(counts),
        rows=samples.tensor([0] * len(counts)),
        page_table=samples.tensor([[0]]),
        initial_slots=samples.tensor([initial for initial, _, _ in requests]),
        prefills=sample_prefills(counts, counts),
    )
