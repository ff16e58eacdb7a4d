from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from core.platforms import Platform, Stream
from core.worker.request_table import RequestTable, upload_ints
from core.worker.sites import StepSites

_FOREVER = 2**31 - 1


@dataclass(frozen=True)
class _SamplingMetadata:
    """The sampling parameters of a batch's rows, as tensors. It is kept while the rows stay."""

    rows: list[int]
    sampling_args: tuple[Tensor, ...]
    """Temperature, top_k, top_p, min_p and the seed."""
    penalties: tuple[Tensor, ...]
    """The prompt lengths and the three penalties. Empty if no row has any."""
    biases: tuple[Tensor, ...]
    """For each bias: its place in the batch, token, amount and end position. Empty if none."""


class Sampler:
    """Samples a batch in which every request has its own parameters. None can affect another."""

    def __init__(
        self, sites: StepSites, platform: Platform, stream: Stream, table: RequestTable
    ) -> None:
        self._sites, self._stream, self._table = sites, stream, table
        rows = table.max_requests + 1
        self._sampling_args = platform.zeros((4, rows), torch.float32)
        self._penalties = platform.zeros((3, rows), torch.float32)
        self._penalties[0].fill_(1)  # for the null row, which is never admitted
        self._prompt_lens = platform.zeros((rows,), torch.int32)
        self._seeds = platform.zeros((rows,), torch.int64)
        self._bits = platform.zeros((8,), torch.uint8)
        self._bits.copy_(torch.tensor([1 << bit for bit in range(8)]))
        self._metadata: _SamplingMetadata | None = None

    def upload_row(self, row: int) -> None:
        """Copy the parameters of a row's new request to the device."""
        self._metadata = None  # it may describe the row's last request
        p = self._table.sampling[row]
        self._sampling_args[:, row] = self._floats([p.temperature, p.top_k, p.top_p, p.min_p])
        self._penalties[:, row] = self._floats(
            [p.repetition_penalty, p.frequency_penalty, p.presence_penalty]
        )
        self._prompt_lens[row].fill_(self._table.prompt_lens[row])
        self._seeds[row].fill_(p.seed)

    def sample(
        self,
        logits: Tensor,
        host_rows: list[int],
        rows: Tensor,
        positions: Tensor,
        max_seq_len: int,
        grammar_masks: Mapping[int, bytes] = {},
    ) -> Tensor:
        """Sample the token at `positions` of each row. `logits` is left as it is."""
        if not (metadata := self._metadata) or metadata.rows != host_rows:
            self._metadata = metadata = self._gather_metadata(host_rows, rows)
        if metadata.biases or metadata.penalties or grammar_masks:
            logits = logits.clone(memory_format=torch.contiguous_format)
        if metadata.biases:
            index, tokens, amounts, ends = metadata.biases
            amounts = amounts.where(positions[index] < ends, 0)
            logits.view(-1).index_add_(0, index.long() * logits.shape[1] + tokens, amounts)
        if metadata.penalties:
            prompt_lens, *strengths = metadata.penalties
            history = self._table.tokens[:, :max_seq_len]
            self._sites.penalize.run(logits, history, rows, prompt_lens, positions, *strengths)
        if grammar_masks:
            self._apply_masks(logits, grammar_masks)
        return self._sites.sample.run(logits, *metadata.sampling_args, positions)

    def _gather_metadata(self, host_rows: list[int], rows: Tensor) -> _SamplingMetadata:
        sampling = self._table.sampling
        sampling_args = (*self._sampling_args.index_select(1, rows), self._seeds[rows])
        penalties: tuple[Tensor, ...] = ()
        biases: tuple[Tensor, ...] = ()
        if any(sampling[row].penalizes for row in host_rows):
            penalties = (self._prompt_lens[rows], *self._penalties.index_select(1, rows))
        biased = [
            self._biases(index, row)
            for index, row in enumerate(host_rows)
            if sampling[row].logit_bias or sampling[row].min_tokens
        ]
        if biased and len(table := np.concatenate(biased)):
            index, tokens, ends = upload_ints(self._stream, table[:, :3].T.copy())
            biases = (index, tokens, self._floats(table[:, 3]), ends)
        return _SamplingMetadata(host_rows, sampling_args, penalties, biases)

    def _biases(self, index: int, row: int) -> np.ndarray:
        """A line for each of a request's biases: `index`, the token, where it ends, the amount.

        `min_tokens` is a bias of minus infinity on the stop tokens.
        """
        p = self._table.sampling[row]
        end = self._table.prompt_lens[row] + p.min_tokens
        stops = p.stop_token_ids if p.min_tokens else ()
        given = len(p.logit_bias)
        lines = np.full((given + len(stops), 4), (index, 0, end, -np.inf))
        lines[:, 1] = [*p.logit_bias, *stops]
        lines[:given, 2], lines[:given, 3] = _FOREVER, [*p.logit_bias.values()]
        return lines

    def _apply_masks(self, logits: Tensor, masks: Mapping[int, bytes]) -> None:
        packed = np.stack([np.frombuffer(mask, np.uint8) for mask in masks.values()])
        bits = self._stream.upload(packed)[:, :, None] & self._bits
        forbidden = bits.flatten(1)[:, : logits.shape[1]] == 0
        index = upload_ints(self._stream, list(masks))
        logits[index] = logits[index].masked_fill(forbidden, -torch.inf)

    def _floats(self, values: list[float] | np.ndarray) -> Tensor:
        return self._stream.upload(np.asarray(values, dtype=np.float32))
