"""Doubles, over gloo, of the libraries that sum by reading the other GPUs' memory.

Each has its library's signatures, and refuses what that library refuses or would get wrong. The
facts are those of aiter's commit e4048607a5, and of torch's CUDASymmetricMemoryOps.cu.
"""

AITER = """
import os, time, torch
import torch.distributed as dist
from core_triton import device

@torch.library.custom_op("aiter_double::sum", mutates_args=())  # an op, so a capture replays it
def summed(x: torch.Tensor) -> torch.Tensor:
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return sum(part.float() for part in parts)

def quantized(wide, size):
    fp8 = torch.float8_e4m3fnuz if device.current.gpu.target == "gfx942" else torch.float8_e4m3fn
    groups = wide.unflatten(1, (-1, size))
    scales = groups.abs().amax(2, keepdim=True) / torch.finfo(fp8).max
    return (groups / scales).flatten(1).to(fp8), scales[..., 0]

class CustomAllreduce:
    def __init__(self, group, device, max_size=1 << 30, enable_register_for_capturing=True):
        assert isinstance(group, dist.ProcessGroup) and dist.get_backend(group) != "nccl"
        assert isinstance(device, (int, str, torch.device))
        store = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        assert isinstance(store, dist.TCPStore)
        self.world_size, self.max_size = dist.get_world_size(group), max_size
        self.disabled = self.world_size not in (2, 4, 6, 8)
        dist.barrier(group)

    def should_custom_ar(self, inp, prefill_support=False):
        # Unless a variable says otherwise, the limit is 64 MiB even if the buffer is smaller.
        fits = 0 < inp.nbytes <= 64 << 20 and inp.nbytes % 16 == 0
        return not self.disabled and fits and inp.is_contiguous()

    def _normed(self, x, residual, weight, eps, use_1stage, widest):
        assert isinstance(use_1stage, bool) and self.world_size != 6
        assert x.nbytes <= self.max_size, "the registered buffer is too small"
        assert x.dtype == residual.dtype == weight.dtype and x.itemsize == 2
        assert x.shape == residual.shape and residual.is_contiguous()
        assert weight.shape == x.shape[1:] and len(weight) % 8 == 0 and 512 <= len(weight) <= widest
        total = summed(x) + residual
        wide = total * (total.square().mean(1, keepdim=True) + eps).rsqrt() * weight
        return wide, total.to(x.dtype)

    def custom_fused_ar_rms(self, input, residual_inp, weight, eps, use_1stage, out_hidden_dim=0,
                            gemma_norm=False):
        if self.should_custom_ar(input):
            wide, total = self._normed(input, residual_inp, weight, eps, use_1stage, 16384)
            return wide.to(input.dtype), total

    def custom_fused_ar_rms_quant(self, input, residual_inp, weight, eps, use_1stage,
                                  gemma_norm=False, emit_bf16=False):
        inputs = (input, residual_inp, weight, eps, len(weight), use_1stage, emit_bf16)
        return self._quantizing(*inputs)

    def custom_fused_ar_rms_per_group_quant(self, input, residual_inp, weight, eps, group_size=128,
                                            use_1stage=False, emit_bf16=False,
                                            transpose_scale=False):
        assert group_size in (8, 16, 32, 64, 128, 256, 512) and len(weight) % group_size == 0
        assert not transpose_scale
        return self._quantizing(input, residual_inp, weight, eps, group_size, use_1stage, emit_bf16)

    def _quantizing(self, x, residual, weight, eps, size, use_1stage, emit_bf16):
        if self.should_custom_ar(x):
            wide, total = self._normed(x, residual, weight, eps, use_1stage, 8192)
            codes, scales = quantized(wide, size)
            return (codes, total, scales, wide.to(x.dtype))[: 3 + emit_bf16]
"""

# A plugin's entry module, so that every process loads it. The ops keep torch's own schemas.
SYMMETRIC_MEMORY = """
import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory as library

CORE_API = 2
buffers = {}  # the group that has mapped each, by its address

def empty(*size, dtype=None, device=None):
    tensor = torch.zeros(*size, dtype=dtype, device=device)
    buffers[tensor.data_ptr()] = None
    return tensor

def rendezvous(tensor, group):
    assert tensor.data_ptr() in buffers
    dist.barrier(dist.distributed_c10d._resolve_process_group(group))
    buffers[tensor.data_ptr()] = group

def check(shared, reduce_op, group_name):
    assert buffers.get(shared.untyped_storage().data_ptr()) == group_name, "not symmetric memory"
    assert shared.is_contiguous() and reduce_op == "sum" and shared.nbytes % 4 == 0
    assert shared.dtype in (torch.bfloat16, torch.float32)

def summed(shared):
    parts = [torch.empty_like(shared) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, shared)
    return sum(parts[1:], parts[0])  # in rank order, rounding each time

@torch.library.impl("symm_mem::one_shot_all_reduce_copy", "CPU")
def one_shot(symm_buffer, local_input, reduce_op, group_name):
    check(symm_buffer, reduce_op, group_name)
    assert local_input.is_contiguous() and local_input.shape == symm_buffer.shape
    return summed(symm_buffer.copy_(local_input))

@torch.library.impl("symm_mem::two_shot_all_reduce_", "CPU")
def two_shot(input, reduce_op, group_name):
    check(input, reduce_op, group_name)
    return input.copy_(summed(input))

library.empty, library.rendezvous = empty, rendezvous
"""


def install_aiter(site, old="", new=""):
    """An aiter that has only its all-reduce, with `old` replaced by `new` to make it faulty."""
    assert old in AITER
    folder = site / "aiter" / "dist" / "device_communicators"
    folder.mkdir(parents=True)
    for package in (folder, *folder.parents[:2]):
        (package / "__init__.py").touch()
    (folder / "custom_all_reduce.py").write_text(AITER.replace(old, new))
