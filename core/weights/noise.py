"""Random tensors in a hurry, for dummy weights and kernel trials."""

import torch

_POOL = 1 << 18


def fill_normal(out: torch.Tensor, std: float, generator: torch.Generator) -> torch.Tensor:
    """Fill a contiguous tensor with normal noise.

    Drawing billions of values takes minutes, so a large tensor is cut from one pool of them,
    at random offsets.
    """
    pieces = out.view(-1).split(_POOL)
    size = len(pieces[0])
    pool = (torch.randn(2 * size, generator=generator) * std).to(out.device, out.dtype)
    offsets = torch.randint(size + 1, (len(pieces),), generator=generator).tolist()
    for piece, offset in zip(pieces, offsets, strict=True):
        piece.copy_(pool[offset : offset + len(piece)])
    return out
