"""Drafting by n-gram lookup, penalties, sampling and logprobs."""

import torch
from torch import Tensor

from core.ops import LookupSpec
from core_cpu.launch import contiguous, empty, launch


def lookup(
    history: Tensor, rows: Tensor, newest: Tensor, spec: LookupSpec
) -> tuple[Tensor, Tensor]:
    count = rows.numel()
    out = torch.empty(count, spec.drafts, dtype=torch.int32), torch.empty(count, dtype=torch.int32)
    rows, newest = contiguous(rows, torch.int32), contiguous(newest, torch.int32)
    inputs = (history, history.stride(0), rows, newest)
    launch("lookup", *out, *inputs, count, spec.shortest, spec.longest, spec.drafts)
    return out


def penalize(logits: Tensor, history: Tensor, *per_row: Tensor) -> None:
    work = contiguous(logits)
    launch("penalize", work, history, history.stride(0), *_all_contiguous(per_row), *logits.shape)
    if work is not logits:
        logits.copy_(work)


def sample(logits: Tensor, *per_row: Tensor) -> Tensor:
    out = empty(logits.shape[:1], torch.int32)
    launch("sample", out, contiguous(logits), *_all_contiguous(per_row), *logits.shape)
    return out


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, ...]:
    rows = logits.shape[0]
    out = (
        torch.empty(rows, dtype=torch.float32),
        torch.empty(rows, dtype=torch.int32),
        torch.empty(rows, top, dtype=torch.int32),
        torch.empty(rows, top, dtype=torch.float32),
    )
    launch(
        "logprobs", *out, contiguous(logits), contiguous(tokens, torch.int32), top, *logits.shape
    )
    return out


def _all_contiguous(tensors: tuple[Tensor, ...]) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]
