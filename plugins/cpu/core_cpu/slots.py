"""The slots of window, compressed and state groups."""

from torch import Tensor

from core.attention import Batch, PagedSlotsSpec, StateSlotsSpec
from core_cpu.attention import request_arguments
from core_cpu.launch import launch


def paged_slots(batch: Batch, lengths: Tensor, spec: PagedSlotsSpec) -> None:
    sizes = (spec.page_size, spec.ratio)
    launch("paged_slots", batch.slots, *request_arguments(batch), lengths, *sizes)


def state_slots(batch: Batch, lengths: Tensor, verifying: bool, spec: StateSlotsSpec) -> None:
    launch(
        "state_slots",
        *(batch.slots, batch.initial_slots, batch.page_table, batch.page_table.stride(0)),
        *(batch.rows, batch.query_starts, len(lengths), lengths),
        *(verifying, spec.page_size, spec.working),
    )
