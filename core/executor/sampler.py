from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from core import ops
from core.executor.rows import upload_ints
from core.layers import Context
from core.platforms import Platform, Stream
from core.scheduler.messages import Admission, Sampling

_FOREVER = 2**31 - 1


@dataclass(frozen=True)
class SamplingSites:
    penalize: ops.Site
    sample: ops.Site
    logprobs: ops.Site

    @classmethod
    def plan(cls, context: Context, vocabulary: int) -> "SamplingSites":
        spec = ops.LogitsSpec("float32", vocabulary)
        return cls(*(context.site(op, spec) for op in (ops.penalize, ops.sample, ops.logprobs)))


class Sampler:
    """Samples a batch in which every row has its own parameters. No row can affect another."""

    def __init__(self, sites: SamplingSites, platform: Platform, stream: Stream, rows: int) -> None:
        self._sites = sites
        self._stream = stream
        self._sampling = dict.fromkeys(range(rows), Sampling(0))
        self._controls = platform.zeros((4, rows), torch.float32)
        self._penalties = platform.zeros((3, rows), torch.float32)
        self._penalties[0].fill_(1)  # for the null row, which is never admitted
        self._prompt_lens = platform.zeros((rows,), torch.int32)
        self._keys = platform.zeros((rows,), torch.int64)
        self._bits = platform.zeros((8,), torch.uint8)
        self._bits.copy_(torch.tensor([1 << bit for bit in range(8)]))
        # Per row: tokens, what to add to their logits, and the position at which that ends.
        self._biases: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def admit(self, new: Admission) -> None:
        row, p = new.row, new.sampling
        self._sampling[row] = p
        self._controls[:, row] = self._floats([p.temperature, p.top_k, p.top_p, p.min_p])
        self._penalties[:, row] = self._floats(
            [p.repetition_penalty, p.frequency_penalty, p.presence_penalty]
        )
        self._prompt_lens[row].fill_(new.prompt_len)
        self._keys[row].fill_(p.key)

        biases = [(token, bias, _FOREVER) for token, bias in p.logit_bias.items()]
        if p.min_tokens:
            biases += [(stop, -np.inf, new.prompt_len + p.min_tokens) for stop in p.stop_token_ids]
        self._biases.pop(row, None)
        if biases:
            tokens, amounts, ends = zip(*biases, strict=True)
            ints = upload_ints(self._stream, [tokens, ends])
            self._biases[row] = (ints[0], self._floats(list(amounts)), ints[1])

    def sample(
        self,
        logits: Tensor,
        host_rows: list[int],
        rows: Tensor,
        positions: Tensor,
        history: Tensor,
        masks: Mapping[int, bytes] = {},
    ) -> Tensor:
        """Draw the token at `positions` of each row. `logits` is left as it is."""
        biased = [(i, *self._biases[row]) for i, row in enumerate(host_rows) if row in self._biases]
        penalized = any(self._sampling[row].penalizes for row in host_rows)
        if biased or penalized or masks:
            logits = logits.clone(memory_format=torch.contiguous_format)
        if biased:
            indices, *columns = zip(*biased, strict=True)
            tokens, amounts, ends = (torch.cat(column) for column in columns)
            index = upload_ints(self._stream, np.repeat(indices, [len(t) for t in columns[0]]))
            amounts = amounts.where(positions[index] < ends, 0)
            logits.view(-1).index_add_(0, index.long() * logits.shape[1] + tokens, amounts)
        if penalized:
            strengths = self._penalties.index_select(1, rows)
            self._sites.penalize.run(
                logits, history, rows, self._prompt_lens[rows], positions, *strengths
            )
        if masks:
            self._mask(logits, masks)
        controls = self._controls.index_select(1, rows)
        return self._sites.sample.run(logits, *controls, self._keys[rows], positions)

    def _mask(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        packed = np.stack([np.frombuffer(mask, np.uint8) for mask in masks.values()])
        bits = self._stream.upload(packed)[:, :, None] & self._bits
        forbidden = bits.flatten(1)[:, : logits.shape[1]] == 0
        index = upload_ints(self._stream, list(masks))
        logits[index] = logits[index].masked_fill(forbidden, -torch.inf)

    def _floats(self, values: list[float]) -> Tensor:
        return self._stream.upload(np.asarray(values, dtype=np.float32))
