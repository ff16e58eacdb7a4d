"""The fused mixture of experts. Tokens are never copied: the multiply gathers its own rows."""

from collections.abc import Callable

import triton.language as tl
from torch import Tensor

from core.ops import Swiglu
from core.weights import Quantized, Weight
from core_triton.kernels.activations import activation, activation_quantize, quantize
from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch
from core_triton.kernels.linear import layout_and_tile, multiply
from core_triton.kernels.numerics import narrow
from core_triton.kernels.routing import align
from core_triton.tiles import expert_class


@kernel
def combine(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    tokens: tl.int32,
    terms: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum the experts' outputs x [tokens, terms, width] by their weights, and add `shared`."""
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (token < tokens) & (column < WIDTH)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for term in range(terms):
        weight = tl.load(weights + token * terms + term, token < tokens, 0.0)
        row = tl.load(x + (token * terms + term) * WIDTH + column, mask & (weight != 0), 0.0)
        total += weight * row.to(tl.float32)
    if shared is not None:
        total += tl.load(shared + token * WIDTH + column, mask, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, narrow(total, out.dtype.element_ty), mask)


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
    adapt: Callable[[int, Tensor, Tensor, None], None] | None = None,
) -> Tensor:
    size = expert_class(ids.numel() // gate_up.stack)
    rows = layout_and_tile(gate_up, x.dtype, size)[1].rows
    routed = (align(ids, gate_up.stack, rows), rows)

    projected = multiply(quantized or x, gate_up, size, biases[0], routed)
    if adapt:
        adapt(0, x, projected, None)
    inner: Tensor | Quantized
    if (scheme := down.packing.activations) and not adapt:
        inner = activation_quantize(projected, kind, gated, scheme, down.input_scale, swiglu)
    else:
        activated = activation(projected, kind, gated, swiglu)
        inner = quantize(activated, scheme, down.input_scale) if scheme else activated
    outputs = multiply(inner, down, size, biases[1], routed)
    if adapt:
        adapt(1, activated, outputs, None)

    out = x.new_empty(x.shape)
    shared = None if shared is None else shared.contiguous()
    (tokens, width), columns = x.shape, min(ceil_pow2(x.shape[1]), 1024)
    launch(
        combine,
        (cdiv(tokens, 2048 // columns), cdiv(width, columns)),
        *(out, outputs, weights.contiguous(), shared, tokens, ids.shape[1]),
        WIDTH=width,
        ROWS=2048 // columns,
        COLUMNS=columns,
    )
    return out
