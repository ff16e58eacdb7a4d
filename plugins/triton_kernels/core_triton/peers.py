"""What the kernels share that sum over the GPUs of one host, by reading each other's memory."""

import os
import socket
from typing import Any

from torch import Tensor, distributed

from core.parallel import Group
from core.weights import Activations, Quantized
from core_triton.kernels.norms import rms_norm, rms_norm_quantize

NormResults = tuple[Tensor, Tensor, Quantized | None]


def registered_group(group: Group) -> Any:
    """The ranks as torch's default process group, on gloo. Core's own groups are not registered
    with torch, but these libraries look theirs up there, to exchange handles for their buffers."""
    if not distributed.is_initialized():
        store = distributed.PrefixStore("peers", group.store)  # type: ignore[attr-defined]
        store.set(f"host {group.rank}", socket.gethostname())
        if len({store.get(f"host {rank}") for rank in range(group.size)}) > 1:
            raise RuntimeError("the ranks are on several hosts")
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # Core's gloo groups name their own address
        distributed.init_process_group("gloo", store=store, rank=group.rank, world_size=group.size)
    return distributed.group.WORLD


def add_and_normalize(
    summed: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    scheme: Activations | None,
    scale: float,
) -> NormResults:
    """The rest of `all_reduce_rms_norm` after its sum, in one launch."""
    if scheme:
        return rms_norm_quantize(summed, residual, weight, eps, scheme, scale)
    return *rms_norm(summed, residual, weight, None, eps), None
