"""The commands that load and unload LoRA adapters.

They carry the tensors themselves. A rank therefore needs no access to an adapter's files, and a
restart brings back what was loaded, even if those have changed or gone.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from core.engine.commands import Command
from core.loading.peft import StoredTensor, StoredUpdate

if TYPE_CHECKING:
    from core.engine.start import Worker
    from core.scheduler.scheduler import Scheduler
    from core.worker.adapter_table import AdapterTable


class _AdapterCommand(Command, frozen=True):
    """A command that a request may cause while others stream. It touches no page of the cache."""

    waits_for_loads: ClassVar[bool] = False


class LoadAdapter(_AdapterCommand, frozen=True):
    """Some of an adapter's updates. With the `last`, a rank keeps its own part of them all, and
    returns the names of the tensors for which it has no layer."""

    digest: str
    updates: list[StoredUpdate]
    last: bool

    def run(self, worker: "Worker", scheduler: "Scheduler | None") -> list[str]:
        from core.worker.adapter_shards import cut_adapter

        table, planned = _table(worker), worker.meta_model.planned
        table.arriving[self.digest] += self.updates
        if not self.last:
            return []
        updates = table.arriving.pop(self.digest)
        table.loaded[self.digest], unused = cut_adapter(updates, planned.model, planned.context)
        return unused


class CompareWithBase(_AdapterCommand, frozen=True):
    """A tensor that is no LoRA factor. A rank returns its name unless the base model has it too."""

    name: str
    tensor: StoredTensor

    def run(self, worker: "Worker", scheduler: "Scheduler | None") -> list[str]:
        from core.worker.adapter_shards import changed_copies

        planned = worker.meta_model.planned
        context = replace(planned.context, checkpoint=worker.updater.checkpoint)
        return changed_copies({self.name: self.tensor}, planned.model, context)


class UnloadAdapter(_AdapterCommand, frozen=True):
    """Frees the host memory of an adapter that no request needs."""

    digest: str

    def run(self, worker: "Worker", scheduler: "Scheduler | None") -> None:
        if scheduler:  # this command may have overtaken the abort of the adapter's last requests
            scheduler.abort_users_of(self.digest)
        _table(worker).arriving.pop(self.digest, None)
        _table(worker).loaded.pop(self.digest, None)


def _table(worker: "Worker") -> "AdapterTable":
    from core.worker.adapter_table import AdapterTable

    table = worker.model_runner.adapters
    assert isinstance(table, AdapterTable)
    return table
