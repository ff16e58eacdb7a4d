"""Rotates queries and keys, and writes keys and values to the cache, in one launch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from core_triton.kernels.launch import cdiv, ceil_pow2, kernel, launch, unit_stride
from core_triton.kernels.numerics import Format, encode, format_of, narrow


@dataclass(frozen=True)
class TransferShape:
    """The source and destination of one tensor, as a compile-time constant."""

    heads: int
    width: int
    rotary: int
    """How many of each head's values are rotated."""
    interleaved: bool
    page: int
    """The cache's page size, or 0 if the destination is a plain tensor."""
    pitch: int
    format: Format | None
    rows: int
    columns: int


@triton.jit
def transfer(
    to: tl.tensor,
    x: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    scale: tl.tensor,
    step: tl.tuple,
    block: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Rotate and store one block of the heads of x [tokens, heads, width]."""
    tokens, slots, positions, table = step
    row = block * SHAPE.rows + tl.arange(0, SHAPE.rows)[:, None]
    column = tl.arange(0, SHAPE.columns)[None, :]
    token, head = row // SHAPE.heads, row % SHAPE.heads
    live = token < tokens
    mask = live & (column < SHAPE.width)
    source = x + token.to(tl.int64) * token_stride + head * head_stride
    values = tl.load(source + column, mask, 0.0).to(tl.float32)

    if SHAPE.rotary:
        ROTARY: tl.constexpr = SHAPE.rotary
        HALF: tl.constexpr = ROTARY // 2
        if SHAPE.interleaved:
            pair, second, partner = column // 2, column % 2 == 1, column ^ 1
        else:
            pair, second, partner = column % HALF, column >= HALF, (column + HALF) % ROTARY
        rotating = live & (column < ROTARY)
        angles = table + tl.load(positions + token, live, 0).to(tl.int64) * ROTARY + pair
        cos, sin = tl.load(angles, rotating, 1.0), tl.load(angles + HALF, rotating, 0.0)
        other = tl.load(source + partner, rotating, 0.0).to(tl.float32)
        values = values * cos + other * tl.where(second, sin, -sin)
        values = narrow(values, x.dtype.element_ty).to(tl.float32)

    if SHAPE.page:
        slot = tl.load(slots + token, live, 0)
        place = ((slot // SHAPE.page).to(tl.int64) * SHAPE.heads + head) * SHAPE.page
        place += slot % SHAPE.page
    else:
        place = row.to(tl.int64)
    FORMAT: tl.constexpr = SHAPE.format
    if FORMAT is not None:
        stored = encode(tl.div_rn(values, scale), FORMAT).to(tl.uint8)
    elif to.dtype.element_ty == tl.float16:
        stored = narrow(tl.minimum(tl.maximum(values, -65504.0), 65504.0), tl.float16)
    else:
        stored = narrow(values, to.dtype.element_ty)
    tl.store(to + place * SHAPE.pitch + column, stored, mask)


@kernel
def rotate_and_cache(
    q_out: tl.tensor,
    q: tl.tensor,
    q_token: tl.int64,
    q_head: tl.int64,
    q_scale: tl.float32,
    k_out: tl.tensor,
    k: tl.tensor,
    k_token: tl.int64,
    k_head: tl.int64,
    k_scale: tl.float32,
    v_out: tl.tensor,
    v: tl.tensor,
    v_token: tl.int64,
    v_head: tl.int64,
    v_scale: tl.float32,
    slots: tl.pi32_t,
    positions: tl.pi32_t,
    table: tl.tensor,
    tokens: tl.int32,
    k_first: tl.int32,
    v_first: tl.int32,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """The blocks of q come first in the grid, then k's, then v's."""
    block = tl.program_id(0)
    step = (tokens, slots, positions, table)
    if block < k_first:
        if Q is not None:
            transfer(q_out, q, q_token, q_head, q_scale, step, block, Q)
    elif block < v_first:
        transfer(k_out, k, k_token, k_head, k_scale, step, block - k_first, K)
    elif V is not None:
        transfer(v_out, v, v_token, v_head, v_scale, step, block - v_first, V)


class Transfer(NamedTuple):
    """A tensor to copy, and where to store it after any rotation and scaling."""

    source: Tensor
    """[tokens, heads, width]."""
    to: Tensor
    """The same shape, or a cache [pages, heads, page, width], which may be a slice of one."""
    scale: float = 1.0

    def shape(self, rotary: int = 0, interleaved: bool = False) -> TransferShape:
        (_, heads, width), to = self.source.shape, self.to
        place = (to.shape[2] if to.dim() == 4 else 0, to.stride(-2))
        element, columns = format_of(str(to.dtype).removeprefix("torch.")), ceil_pow2(width)
        rows = max(1, 2048 // columns)
        return TransferShape(heads, width, rotary, interleaved, *place, element, rows, columns)


def rotate_and_store(
    q: Tensor | None,
    k: Transfer,
    v: Transfer | None,
    slots: Tensor,
    positions: Tensor,
    table: Tensor | None = None,
    interleaved: bool = False,
) -> Any:
    """Store k and v, and return q. Given a rope `table`, q and k are rotated."""
    rotated = Transfer(q, q.new_empty(q.shape)) if q is not None and table is not None else None
    arguments: list[object] = []
    shapes: dict[str, TransferShape | None] = {}
    ends = [0]
    for name, each in {"Q": rotated, "K": k, "V": v}.items():
        if each is None:
            arguments += [None, None, 0, 0, 1.0]
            shapes[name] = None
            ends.append(ends[-1])
            continue
        x, to = unit_stride(each.source), each.to
        rotary = 0 if table is None or name == "V" else table.shape[1]
        shapes[name] = shape = each.shape(rotary, interleaved)
        strides = (x.stride(0), x.stride(1) if shape.heads > 1 else 0)
        arguments += [to.view(torch.uint8) if shape.format else to, x, *strides, float(each.scale)]
        ends.append(ends[-1] + cdiv(len(x) * shape.heads, shape.rows))
    step = (slots, positions, k.source if table is None else table, len(positions))
    launch(rotate_and_cache, (ends[3],), *arguments, *step, *ends[1:3], **shapes)
    return rotated.to if rotated else q


def rotate(x: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    out = x.new_empty(x.shape)
    rotate_and_store(None, Transfer(x, out), None, positions, positions, table, interleaved)
    return out


def rope(
    q: Tensor, k: Tensor, positions: Tensor, table: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    keys = Transfer(k, k.new_empty(k.shape))
    return rotate_and_store(q, keys, None, positions, positions, table, interleaved), keys.to
