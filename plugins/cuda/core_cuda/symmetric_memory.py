"""An all-reduce through torch's symmetric memory, and then one launch for the add and the norm."""

from functools import cache

import torch
from torch import Tensor
from torch.distributed import _symmetric_memory

from core.parallel import Group
from core.weights import Activations
from core_cuda.limits import ALL_REDUCE_BYTES, ONE_SHOT_BYTES
from core_triton import vendor
from core_triton.peers import NormResults, add_and_normalize, registered_group


@cache
def _shared_buffer(group: Group, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, str]:
    """This rank's buffer, which all the others have mapped, and torch's name for the group."""
    name = registered_group(group).group_name
    buffer = _symmetric_memory.empty(ALL_REDUCE_BYTES // dtype.itemsize, dtype=dtype, device=device)
    _symmetric_memory.rendezvous(buffer, name)
    return buffer, name


def _all_reduce(x: Tensor, group: Group) -> Tensor:
    buffer, name = _shared_buffer(group, x.dtype, x.device)
    if x.nbytes > ALL_REDUCE_BYTES:
        return vendor.all_reduce(x, group)
    shared = buffer[: x.numel()].view(x.shape)
    if x.nbytes <= ONE_SHOT_BYTES:  # whose kernel also copies x into the buffer
        return torch.ops.symm_mem.one_shot_all_reduce_copy(shared, x.contiguous(), "sum", name)
    # The norm has read the buffer before this rank's next sum begins, as both are on one stream.
    return torch.ops.symm_mem.two_shot_all_reduce_(shared.copy_(x), "sum", name)


def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    group: Group,
    scheme: Activations | None,
    scale: float,
) -> NormResults:
    return add_and_normalize(_all_reduce(x, group), residual, weight, eps, scheme, scale)
