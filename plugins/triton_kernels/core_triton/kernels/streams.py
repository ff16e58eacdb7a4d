"""Hyper-connections in two launches.

The projection reads all of a token's streams, and its matrix is too large for one program to read
quickly. So `mix` splits the width among programs, and `collapse` sums their parts.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.ops import StreamsSpec, StreamWeights
from core.weights import Quantized
from core_triton import device
from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch, register_limit
from core_triton.kernels.numerics import dot, narrow, sigmoid
from core_triton.kernels.quantize import empty_quantized, scheme_of, store_quantized

_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(64)
_MAX_SPLITS, _MERGED = 64, tl.constexpr(16)


@dataclass(frozen=True)
class _Shape:
    """The sizes of a `StreamsSpec`, as a compile-time constant. Padded ones are powers of two."""

    count: int
    padded_count: int
    width: int
    padded_width: int
    outputs: int
    padded_outputs: int
    """It leaves room after the projection's outputs for the streams' sum of squares."""
    rounds: int


@kernel
def mix(
    mixed: tl.tensor,
    partial: tl.tensor,
    x: tl.tensor,
    streams: tl.tensor,
    mixing: tl.tensor,
    projection: tl.tensor,
    tokens: tl.int32,
    S: tl.constexpr,
) -> None:
    """Compute some columns of the new streams, and their part of the projection."""
    COUNT: tl.constexpr = S.count
    token = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None]).to(tl.int64)
    live, output = token < tokens, tl.arange(0, S.padded_outputs)[None, :]
    sums = tl.full((_ROWS, S.padded_outputs), 0, tl.float32)
    squares = tl.full((_ROWS, 1), 0, tl.float32)
    for start in range(tl.program_id(1) * _COLUMNS, S.width, tl.num_programs(1) * _COLUMNS):
        column = start + tl.arange(0, _COLUMNS)
        mask = live & (column[None, :] < S.width)
        at = token * (S.count * S.width) + column[None, :]
        sublayer = tl.load(x + token * S.width + column[None, :], mask, 0.0).to(tl.float32)
        for new in range(S.count):
            total = sublayer
            if mixing is not None:
                weights = mixing + token * ((1 + S.count) * S.count) + new
                total *= tl.load(weights, live, 0.0)
                for old in tl.static_range(COUNT):
                    stream = tl.load(streams + at + old * S.width, mask, 0.0).to(tl.float32)
                    total += stream * tl.load(weights + (1 + old) * S.count, live, 0.0)
            elif streams is not None:
                total += tl.load(streams + at + new * S.width, mask, 0.0).to(tl.float32)
            rounded = narrow(total, mixed.dtype.element_ty)
            tl.store(mixed + at + new * S.width, rounded, mask)

            total = rounded.to(tl.float32)
            squares += tl.sum(total * total, 1, keep_dims=True)
            matrix = projection + (output * S.count + new) * S.width + column[:, None]
            inside = (output < S.outputs) & (column[:, None] < S.width)
            sums = dot(total, tl.load(matrix, inside, 0.0), sums)
    part = (token * tl.num_programs(1) + tl.program_id(1)) * S.padded_outputs
    tl.store(partial + part + output, tl.where(output == S.outputs, squares, sums), live)


@triton.jit
def _logits(
    projected: tl.tuple, token: tl.tensor, output: tl.tensor, norm_eps: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Finish the projection's `output` [a, b] for each `token` [n], as [n, a, b]."""
    partial, splits, scale, base = projected
    output = tl.minimum(output, S.outputs - 1)
    sums = tl.full((token.shape[0], output.shape[0], output.shape[1]), 0, tl.float32)
    squares = tl.full((token.shape[0], 1, 1), 0, tl.float32)
    for start in range(0, splits, _MERGED):
        split = start + tl.arange(0, _MERGED)[:, None, None, None]
        parts = partial + (token[None, :, None, None] * splits + split) * S.padded_outputs
        sums += tl.sum(tl.load(parts + output[None, None, :, :], split < splits, 0.0), 0)
        squares += tl.sum(tl.load(parts + S.outputs, split < splits, 0.0), 0)
    sums *= tl.rsqrt(squares / (S.count * S.width) + norm_eps)
    return sums * tl.load(scale + output)[None, :, :] + tl.load(base + output)[None, :, :]


@kernel
def collapse(
    out: tl.tensor,
    following: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    mixed: tl.tensor,
    partial: tl.tensor,
    scale: tl.tensor,
    base: tl.tensor,
    norm: tl.tensor,
    tokens: tl.int32,
    splits: tl.int32,
    eps: tl.float32,
    norm_eps: tl.float32,
    static_scale: tl.float32,
    S: tl.constexpr,
    SCHEME: tl.constexpr,
) -> None:
    """A program for each token makes the sublayer's input. Further ones make the mixing, for
    several tokens each, since Sinkhorn's rounds are a long chain that the input need not wait for.
    """
    COUNT: tl.constexpr = S.count
    projected, new = (partial, splits, scale, base), tl.arange(0, S.padded_count)[None, :]
    if tl.program_id(0) < tokens:
        row = tl.program_id(0) + tl.full((1,), 0, tl.int64)
        gates = tl.sum(sigmoid(_logits(projected, row, new, norm_eps, S)) + eps, 0)
        rows, column = row[:, None], tl.arange(0, S.padded_width)[None, :]
        inside, values = column < S.width, tl.full((1, S.padded_width), 0, tl.float32)
        for each in tl.static_range(COUNT):
            stream = tl.load(mixed + (rows * COUNT + each) * S.width + column, inside, 0.0)
            values += stream.to(tl.float32) * tl.sum(tl.where(new == each, gates, 0.0))
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / S.width + norm_eps)
        values *= tl.load(norm + column, inside, 0.0).to(tl.float32)
        result = narrow(values, out.dtype.element_ty)
        tl.store(out + rows * S.width + column, result, inside)
        if SCHEME is not None:
            WIDTH: tl.constexpr = S.width
            values = result.to(tl.float32)
            absmax = tl.max(tl.abs(values), 1, keep_dims=True)
            store_quantized(
                codes, scales, values, rows, rows >= 0, 0, absmax, static_scale, WIDTH, SCHEME
            )
    elif following is not None:
        # Past the last token it repeats that one, and stores the same values again.
        token = (tl.program_id(0) - tokens) * _ROWS + tl.arange(0, _ROWS)
        token = tl.minimum(token, tokens - 1).to(tl.int64)
        own = following + token[:, None, None] * (S.outputs - COUNT)
        out_gates = 2 * sigmoid(_logits(projected, token, COUNT + new, norm_eps, S))
        tl.store(own + new[None, :, :], out_gates, (new < COUNT)[None, :, :])

        old = tl.arange(0, S.padded_count)[:, None]
        real, cell = ((old < COUNT) & (new < COUNT))[None, :, :], (1 + old) * COUNT + new
        matrix = tl.where(real, _logits(projected, token, COUNT + cell, norm_eps, S), -1e30)
        matrix = tl.exp(matrix - tl.max(matrix, 2, keep_dims=True))
        matrix = tl.where(real, matrix / tl.sum(matrix, 2, keep_dims=True) + eps, 0.0)
        matrix /= tl.sum(matrix, 1, keep_dims=True) + eps
        for _ in range(S.rounds - 1):
            matrix /= tl.sum(matrix, 2, keep_dims=True) + eps
            matrix /= tl.sum(matrix, 1, keep_dims=True) + eps
        tl.store(own + cell[None, :, :], matrix, real)


def mix_streams(
    x: Tensor,
    streams: Tensor | None,
    mixing: Tensor | None,
    weights: StreamWeights,
    spec: StreamsSpec,
    static_scale: float,
) -> tuple[Tensor, Tensor, Tensor | None, Quantized | None]:
    tokens, count, width, scheme = len(x), spec.streams, spec.width, spec.scheme
    shape = _Shape(
        *(count, ceil_pow2(count), width, ceil_pow2(width, max(2, scheme.group if scheme else 0))),
        *(spec.outputs, ceil_pow2(spec.outputs + 1, 16), spec.rounds),
    )
    blocks = cdiv(tokens, _ROWS.value)
    wanted = cdiv(4 * device.current.gpu.units, blocks)
    splits = min(wanted, cdiv(width, _COLUMNS.value), _MAX_SPLITS)
    out, mixed = x.new_empty(x.shape), x.new_empty(tokens, count, width)
    partial = x.new_empty(tokens, splits, shape.padded_outputs, dtype=torch.float32)
    inputs = (None if each is None else each.contiguous() for each in (x, streams, mixing))
    arguments = (mixed, partial, *inputs, weights.projection, tokens)
    launch(mix, (blocks, splits), *arguments, S=shape, num_stages=1, **register_limit(4))

    following = partial.new_empty(tokens, 1 + count, count) if spec.rounds else None
    quantized = empty_quantized(x, tokens, width, scheme) if scheme else None
    launch(
        collapse,
        (tokens + (blocks if spec.rounds else 0),),
        *(out, following, *(quantized[:2] if quantized else (None, None)), mixed, partial),
        *(*weights[1:], tokens, splits, spec.eps, spec.norm_eps, float(static_scale)),
        S=shape,
        SCHEME=scheme and scheme_of(scheme),
        num_warps=4 if width <= 2048 else 8,
    )
    return out, mixed, following, quantized
