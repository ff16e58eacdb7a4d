"""The fused mixture of experts. Tokens are never copied: outputs multiply gathers its own rows."""

from torch import Tensor

from core.ops import Swiglu
from core.weights import Quantized, Weight
from core_triton.kernels.activations import activation, activation_quantize
from core_triton.kernels.linear import add_rows, layout_and_tile, multiply
from core_triton.kernels.routing import align


def experts(
    x: Tensor,
    quantized: Quantized | None,
    gate_up: Weight,
    down: Weight,
    ids: Tensor,
    weights: Tensor,
    shared: Tensor | None,
    kind: str,
    gated: bool = True,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
    swiglu: Swiglu | None = None,
) -> Tensor:
    rows_per_expert = ids.numel() // gate_up.stack
    size = (rows_per_expert > 16) + (rows_per_expert > 64)
    rows = layout_and_tile(gate_up, x.dtype, size)[1].rows
    routed = (align(ids, gate_up.stack, rows), rows)

    projected = multiply(quantized or x, gate_up, size, biases[0], routed)
    inner: Tensor | Quantized
    if scheme := down.packing.activations:
        inner = activation_quantize(projected, kind, gated, scheme, down.input_scale, swiglu)
    else:
        inner = activation(projected, kind, gated, swiglu)
    outputs = multiply(inner, down, size, biases[1], routed)

    out = x.new_empty(x.shape)
    shared = None if shared is None else shared.contiguous()
    add_rows(out, outputs, weights.contiguous(), shared, ids.shape[1])
    return out
