"""The depthwise causal convolution that precedes a recurrent layer, with its SiLU."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from core.attention import AttentionBackend, Batch, Cache, ConvSpec
from core_triton.kernels.launch import aligned_rows, cdiv, ceil_pow2, kernel, launch
from core_triton.kernels.numerics import narrow, sigmoid
from core_triton.kernels.ragged import block_count, find_request


@triton.jit
def _load_inputs(
    x: tl.tensor,
    stride: tl.tensor,
    history: tl.tensor,
    token: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """A request's inputs. Negative tokens come from its state, which ends at `history`."""
    new = tl.load(x + token * stride, mask & (token >= 0), 0.0).to(tl.float32)
    return new + tl.load(history + token * CHANNELS, mask & (token < 0), 0.0).to(tl.float32)


@kernel
def convolve(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    query_starts: tl.pi32_t,
    initial_slots: tl.pi32_t,
    slots: tl.pi32_t,
    requests: tl.int32,
    stride: tl.int64,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program takes a block of one request's tokens, and a block of channels.

    Only a request's first block reads its initial state, so only that block may overwrite it.
    """
    request, first, count, offset = find_request(
        query_starts, requests, tl.program_id(0), 1, ROWS, ROWS - 1
    )
    if offset >= count:
        return
    token = offset + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    within = channel < CHANNELS
    mask = (token < count) & within
    initial = tl.load(initial_slots + request).to(tl.int64)
    history = states + (initial + 1) * HISTORY * CHANNELS + channel
    inputs = x + first * stride + channel
    state_dtype: tl.constexpr = states.dtype.element_ty

    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for tap in tl.static_range(HISTORY + 1):
        values = _load_inputs(inputs, stride, history, token + (tap - HISTORY), mask, CHANNELS)
        sums += values * tl.load(weight + tap * CHANNELS + channel, within, 0.0)
    if bias is not None:
        sums += tl.load(bias + channel, within, 0.0)
    at = (first + token).to(tl.int64) * CHANNELS + channel
    tl.store(out + at, narrow(sums * sigmoid(sums), out.dtype.element_ty), mask)

    slot = tl.load(slots + first + token, token < count, 0).to(tl.int64)
    storing = mask & (slot != 0) & ((slot != initial) | (token < ROWS))
    for row in tl.static_range(HISTORY):  # a row is made from later ones, so this works in place
        kept = _load_inputs(inputs, stride, history, token + (row + 1 - HISTORY), storing, CHANNELS)
        tl.debug_barrier()
        destination = states + (slot * HISTORY + row) * CHANNELS + channel
        tl.store(destination, narrow(kept, state_dtype), storing)

    if (offset == 0) & (initial != 0):  # store for a later block's token that overwrites the state
        last = -1
        for start in range(ROWS, count, 1024):
            index = start + tl.arange(0, 1024)
            in_place = tl.load(slots + first + index, index < count, 0) == initial
            last = tl.maximum(last, tl.max(tl.where(in_place, index, -1), 0))
        if last >= 0:
            for age in tl.static_range(HISTORY):
                latest = tl.load(inputs + (last - age) * stride, within, 0.0).to(tl.float32)
                tl.store(history - (age + 1) * CHANNELS, narrow(latest, state_dtype), within)


class CausalConv(AttentionBackend):
    """The backend of `causal_conv`. A state is [kernel_size - 1, channels], oldest input first."""

    spec: ConvSpec
    captures_prepare = splits_itself = True

    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor:
        x, weight, bias = inputs
        x, (states,) = aligned_rows(x), cache.tensors.values()
        out = x.new_empty(x.shape)
        batch.outside_graph(self._launch, out, x, weight.contiguous(), bias, states)
        return out

    def _launch(
        self, batch: Batch, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, states: Tensor
    ) -> None:
        (tokens, channels), requests = x.shape, len(batch.rows)
        history = self.spec.kernel_size - 1
        rows = ceil_pow2(history, 4 if tokens <= 4 * requests else 32)
        columns = min(ceil_pow2(channels, 16), 512 if rows < 32 else 128)
        launch(
            convolve,
            (block_count(tokens, requests, 1, rows), cdiv(channels, columns)),
            *(out, x, weight, bias, states),
            *(batch.query_starts, batch.initial_slots, batch.slots, requests, x.stride(0)),
            CHANNELS=channels,
            HISTORY=history,
            ROWS=rows,
            COLUMNS=columns,
        )
