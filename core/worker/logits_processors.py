"""Applies the penalties and the logits processors, each to the requests that use it."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import numpy as np
from torch import Tensor

from core.messages import Sampling
from core.ops import LogitsBatch, Samples, Site
from core.platforms import Platform, Stream
from core.step.schedule import GRAMMAR, GrammarMasks, SchedulerOutput
from core.worker.request_table import RequestTable, upload_ints
from core.worker.sites import ProcessorSite, StepSites

_PENALTIES = ""  # a name that no plugin's processor has

_Launch = Callable[[Tensor, Tensor, Tensor], None]
"""A processor with its uploaded arguments. It takes the logits, and their rows and positions."""


class LogitsProcessors:
    """Runs the processors that a step's requests use, in order, with one launch for each.

    They run from Python, between graphs, so their arguments may have any size. The arguments stay
    on the device while the same requests sample.
    """

    def __init__(self, sites: StepSites, stream: Stream, table: RequestTable) -> None:
        self._sites, self._stream, self._table = sites, stream, table
        penalties = ProcessorSite(_PENALTIES, 0, sites.penalize)
        self._ordered = sorted([penalties, *sites.processors], key=lambda each: each.order)
        self._users: dict[int, Sampling] = {}  # by row, for the requests that use any
        self._prompt_lens = [0] * (table.max_requests + 1)
        self._rows: list[int] = []  # of the requests that sample, or none if none uses any
        self._masks: GrammarMasks = GrammarMasks({})
        self._history = table.tokens
        self._launches: dict[tuple[int, int], dict[str, _Launch]] = {}  # by the logits' shape

    def begin_step(self, scheduled: SchedulerOutput, masks: GrammarMasks) -> bool:
        """Take note of a step's requests. Returns whether any of them has its logits processed."""
        for new in scheduled.admissions:
            self._launches.clear()
            self._users.pop(new.row, None)
            self._prompt_lens[new.row] = new.prompt_len
            if new.sampling.processors or new.sampling.penalizes:
                self._users[new.row] = new.sampling
        self._masks, rows = masks, []
        if masks.masks or not self._users.keys().isdisjoint(scheduled.rows if self._users else ()):
            rows = [scheduled.rows[index] for index in scheduled.sampled]
            self._history = self._table.tokens[:, : scheduled.max_seq_len]
        if rows != self._rows:
            self._rows, self._launches = rows, {}
        return bool(rows)

    def apply(
        self, logits: Tensor, rows: Tensor, positions: Tensor, per_request: int, drafting: bool
    ) -> None:
        """Process, in place, logits that have `per_request` rows for each request."""
        if not self._rows:
            return
        if (launches := self._launches.get(shape := (len(logits), per_request))) is None:
            launches = self._launches[shape] = self._upload(*shape)
        for name, _, site in self._ordered:
            if name == GRAMMAR and self._masks.masks and not drafting:
                masks = {
                    request * per_request + depth: mask
                    for request, own in self._masks.masks.items()
                    for depth, mask in enumerate(own)
                }
                self._bind(site, masks, per_request)(logits, rows, positions)
            elif launch := launches.get(name):
                launch(logits, rows, positions)

    def warm_up(self, platform: Platform) -> None:
        """Run each kernel on the inputs of its trial, so that no request waits for a compiler."""
        for site in {each.site: None for each in self._sites.processors}:
            if site.implementation is not site.op.reference:
                list(site.op.trial(site.run, site.spec, Samples(site.spec, platform)))

    def _upload(self, samples: int, per_request: int) -> dict[str, _Launch]:
        """Bind each processor that is in use."""
        users = {
            request * per_request + depth: self._users[row]
            for request, row in enumerate(self._rows)
            if row in self._users
            for depth in range(per_request)
        }
        launches = {}
        for name, _, site in self._sites.processors:
            own = {n: each.processors[name] for n, each in users.items() if name in each.processors}
            if own:
                launches[name] = self._bind(site, own, per_request)
        if any(each.penalizes for each in users.values()):
            strengths, prompt_lens = np.zeros((3, samples), np.float32), np.zeros(samples, np.int32)
            strengths[0] = 1
            for n, p in users.items():
                strengths[:, n] = p.repetition_penalty, p.frequency_penalty, p.presence_penalty
                prompt_lens[n] = self._prompt_lens[self._rows[n // per_request]]
            uploaded = (self._stream.upload(prompt_lens), self._stream.upload(strengths))
            launches[_PENALTIES] = partial(self._penalize, *uploaded)
        return launches

    def _bind(self, site: Site, arguments: dict[int, bytes], per_request: int) -> _Launch:
        """Upload a processor's `arguments` for those rows of the logits. Equal ones go once."""
        distinct = list(dict.fromkeys(arguments.values()))
        offsets = accumulate((len(each) // 4 for each in distinct), initial=0)
        starts = dict(zip(distinct, offsets, strict=False))
        lines = [
            (index, row, self._prompt_lens[row], starts[own], starts[own] + len(own) // 4)
            for index, own in arguments.items()
            for row in [self._rows[index // per_request]]
        ]
        words = np.frombuffer(b"".join(distinct), np.int32)
        uploaded = upload_ints(self._stream, np.concatenate([*np.transpose(lines), words]))
        indices, own_rows, prompt_lens, first, end = uploaded[: 5 * len(lines)].view(5, -1)
        fixed = (indices, own_rows, prompt_lens, first, end, uploaded[5 * len(lines) :])

        def launch(logits: Tensor, rows: Tensor, positions: Tensor) -> None:
            site.run(logits, LogitsBatch(*fixed, positions, self._history, self._table.seeds))

        return launch

    def _penalize(
        self,
        prompt_lens: Tensor,
        strengths: Tensor,
        logits: Tensor,
        rows: Tensor,
        positions: Tensor,
    ) -> None:
        self._sites.penalize.run(logits, self._history, rows, prompt_lens, positions, *strengths)
