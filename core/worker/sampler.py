from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from core.messages import Sampling
from core.platforms import Platform, Stream
from core.step.schedule import Admission
from core.worker.request_table import upload_ints
from core.worker.sites import StepSites

_FOREVER = 2**31 - 1


@dataclass(frozen=True)
class _Lineup:
    """What depends only on which rows sample. Most steps can keep that of the step before."""

    rows: list[int]
    controls: tuple[Tensor, ...]
    penalties: tuple[Tensor, ...]
    """Empty if no row has any,"""
    biases: tuple[Tensor, ...]
    """and so is this."""


class Sampler:
    """Samples a batch in which every row has its own parameters. No row can affect another."""

    def __init__(self, sites: StepSites, platform: Platform, stream: Stream, rows: int) -> None:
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
        self._lineup: _Lineup | None = None

    def admit(self, new: Admission) -> None:
        row, p = new.row, new.sampling
        self._sampling[row], self._lineup = p, None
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
        if not (lineup := self._lineup) or lineup.rows != host_rows:
            self._lineup = lineup = self._line_up(host_rows, rows)
        if lineup.biases or lineup.penalties or masks:
            logits = logits.clone(memory_format=torch.contiguous_format)
        if lineup.biases:
            index, tokens, amounts, ends = lineup.biases
            amounts = amounts.where(positions[index] < ends, 0)
            logits.view(-1).index_add_(0, index.long() * logits.shape[1] + tokens, amounts)
        if lineup.penalties:
            prompt_lens, *strengths = lineup.penalties
            self._sites.penalize.run(logits, history, rows, prompt_lens, positions, *strengths)
        if masks:
            self._mask(logits, masks)
        return self._sites.sample.run(logits, *lineup.controls, positions)

    def _line_up(self, host_rows: list[int], rows: Tensor) -> _Lineup:
        controls = (*self._controls.index_select(1, rows), self._keys[rows])
        penalties: tuple[Tensor, ...] = ()
        biases: tuple[Tensor, ...] = ()
        if any(self._sampling[row].penalizes for row in host_rows):
            penalties = (self._prompt_lens[rows], *self._penalties.index_select(1, rows))
        biased = [(i, *self._biases[row]) for i, row in enumerate(host_rows) if row in self._biases]
        if biased:
            indices, *columns = zip(*biased, strict=True)
            index = upload_ints(self._stream, np.repeat(indices, [len(t) for t in columns[0]]))
            biases = (index, *map(torch.cat, columns))
        return _Lineup(host_rows, controls, penalties, biases)

    def _mask(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        packed = np.stack([np.frombuffer(mask, np.uint8) for mask in masks.values()])
        bits = self._stream.upload(packed)[:, :, None] & self._bits
        forbidden = bits.flatten(1)[:, : logits.shape[1]] == 0
        index = upload_ints(self._stream, list(masks))
        logits[index] = logits[index].masked_fill(forbidden, -torch.inf)

    def _floats(self, values: list[float]) -> Tensor:
        return self._stream.upload(np.asarray(values, dtype=np.float32))
