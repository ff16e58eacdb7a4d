"""The fused mixture of experts. Tokens are never copied: each multiply gathers its own rows."""

from torch import Tensor

from core.weights import Quantized, Weight
from core_triton.kernels.activations import activation, activation_quantize
from core_triton.kernels.linear import add_rows, multiply, plan
from core_triton.kernels.routing import align


def experts(
    x: Tensor,
    rounded: Quantized | None,
    gate_up: Weight,
    down: Weight,
    ids: Tensor,
    weights: Tensor,
    shared: Tensor | None,
    kind: str,
) -> Tensor:
    load = ids.numel() // gate_up.stack
    size = (load > 16) + (load > 64)
    rows = plan(gate_up, x.dtype, size)[1].rows
    routed = (align(ids, gate_up.stack, rows), rows)

    both = multiply(rounded or x, gate_up, size, routed=routed)
    inner: Tensor | Quantized
    if scheme := down.packing.activations:
        inner = activation_quantize(both, kind, True, scheme, down.input_scale)
    else:
        inner = activation(both, kind, True)
    each = multiply(inner, down, size, routed=routed)

    out = x.new_empty(x.shape)
    shared = None if shared is None else shared.contiguous()
    add_rows(out, each, weights.contiguous(), shared, ids.shape[1])
    return out
