"""A rank's LoRA adapters: those on the host, those in slots, and the slot of each token."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from core.ipc import heartbeat
from core.layers.lora import LoraLayers
from core.loading.peft import StoredUpdate
from core.platforms import Platform, Stream
from core.step.lookahead import decode_tokens
from core.worker.adapter_shards import Shards
from core.worker.messages import WorkerInput
from core.worker.request_table import RequestTable

_NO_SLOT = -1


class NoAdapters:
    """The adapters of a model without --enable-lora. Each method of `AdapterTable` returns a
    context, within which the model's layers apply the adapters of some rows."""

    def for_step(self, step: WorkerInput) -> AbstractContextManager[None]:
        """Enter a step's new requests, and select the adapters of all its tokens."""
        return nullcontext()

    def for_samples(self) -> AbstractContextManager[None]:
        """Select the adapters of the rows that the step samples from."""
        return nullcontext()

    def for_request(self, start: int) -> AbstractContextManager[None]:
        """Select the adapter of the request whose tokens begin at `start`, for as many rows."""
        return nullcontext()


class AdapterTable(NoAdapters):
    """Puts adapters in the slots that the scheduler chose, and tells the layers each row's slot.

    The host knows every request's slot, so it writes them to a fixed buffer, which graphs read.
    """

    def __init__(
        self,
        layers: LoraLayers,
        platform: Platform,
        stream: Stream,
        table: RequestTable,
        token_budget: int,
    ) -> None:
        self.arriving = defaultdict[str, list[StoredUpdate]](list)
        """By digest: the parts so far of adapters that come in several commands."""
        self.loaded: dict[str, Shards] = {}
        self._layers, self._stream = layers, stream
        layers.allocate(platform)
        self._in_slots: dict[int, str] = {}
        self._row_slots = np.full(table.null_row + 1, _NO_SLOT, np.int32)
        max_tokens = max(2, token_budget, table.max_requests * decode_tokens(table.lookahead))
        self._slots = platform.zeros((2, max_tokens), torch.int32)  # of the tokens, and the samples
        self._uploaded: object = None  # what those were made of

    def for_step(self, step: WorkerInput) -> AbstractContextManager[None]:
        scheduled, width = step.scheduled, step.samples_per_request
        for new in scheduled.admissions:
            self._row_slots[new.row] = self._fill(*new.adapter) if new.adapter else _NO_SLOT
        own = self._row_slots[scheduled.rows]
        contents = (own.tobytes(), scheduled.token_counts, scheduled.sampled, width)
        if contents != self._uploaded:
            slots = np.full(self._slots.shape, _NO_SLOT, np.int32)
            tokens = own.repeat(np.array(scheduled.token_counts, np.int32) * width)
            samples = own[scheduled.sampled].repeat(width)
            slots[0, : len(tokens)], slots[1, : len(samples)] = tokens, samples
            self._stream.upload_into(self._slots, slots)
            self._uploaded = contents
        return self._selecting(self._slots[0])

    def for_samples(self) -> AbstractContextManager[None]:
        return self._selecting(self._slots[1])

    def for_request(self, start: int) -> AbstractContextManager[None]:
        return self._selecting(self._slots[0, start:])

    def _fill(self, slot: int, digest: str) -> int:
        if self._in_slots.get(slot) != digest:
            shards = self.loaded[digest]
            for layer in self._layers:
                layer.fill(slot, shards.get(layer))
                heartbeat.tick()
            self._in_slots[slot] = digest
        return slot

    @contextmanager
    def _selecting(self, slots: Tensor) -> Iterator[None]:
        self._layers.slots = slots
        try:
            yield
        finally:
            self._layers.slots = None
