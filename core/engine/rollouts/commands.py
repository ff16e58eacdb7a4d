"""The commands with which the front end puts ranks to sleep, and updates their weights."""

from typing import TYPE_CHECKING

from msgspec import Struct

from core.engine.commands import Command
from core.engine.weight_files import FileStamp
from core.errors import CoreError

if TYPE_CHECKING:
    from core.engine.start import Worker
    from core.scheduler.scheduler import Scheduler

MEMORY_TAGS = frozenset({"weights", "kv_cache"})


class WeightVersion(Struct, frozen=True):
    """A version of the weights, as the files that it can be loaded from."""

    number: int = 0
    updates: list[list[FileStamp]] = []
    """The files of each update, newest first. All but the oldest hold only some tensors."""
    includes_start: bool = True
    """Whether the checkpoint that the engine started from lies beneath those."""

    @property
    def is_partial(self) -> bool:
        """Whether the newest update leaves some tensors to older files."""
        return len(self.updates) + self.includes_start > 1


class SetSleep(Command, frozen=True):
    """Releases the memory with these tags, and restores the rest. No request may be running."""

    released: frozenset[str]
    discard_weights: bool = False

    def run(self, worker: "Worker", scheduler: "Scheduler | None") -> None:
        assert worker.sleeper
        if scheduler and "kv_cache" in self.released:
            scheduler.cache.forget_prefixes()
        worker.sleeper.release(self.released, self.discard_weights)
        worker.sleeper.restore(MEMORY_TAGS - self.released)


class ForgetPrefixes(Command, frozen=True):
    """Empties the prefix cache on the device. Running requests keep their pages."""

    def run(self, worker: "Worker", scheduler: "Scheduler | None") -> None:
        if scheduler:
            scheduler.cache.forget_prefixes()


class CheckWeights(Command, frozen=True):
    """The first step of an update. Returns the tensors that a rank has no use for."""

    version: WeightVersion

    def run(self, worker: "Worker", scheduler: "Scheduler | None") -> list[str]:
        rendezvous = worker.rendezvous
        return worker.updater.check(self.version, rendezvous.rank, rendezvous.layout.size)


class StageWeights(Command, frozen=True):
    """The second step, which loads a version beside the served one. None drops what is staged."""

    version: WeightVersion | None

    def run(self, worker: "Worker", scheduler: "Scheduler | None") -> None:
        if self.version:
            worker.updater.stage(self.version)
        else:
            worker.updater.discard()


class ApplyWeights(Command, frozen=True):
    """The last step, for which no request may be running. After a restart it stages them too."""

    version: WeightVersion

    def run(self, worker: "Worker", scheduler: "Scheduler | None") -> None:
        try:
            worker.updater.stage(self.version)
        except CoreError as error:
            number = self.version.number
            raise CoreError(f"Version {number} of the weights cannot be loaded. {error}") from None
        worker.updater.apply()
        if scheduler:
            scheduler.cache.forget_prefixes()


class HaveFilesChanged(Command, frozen=True):
    """Returns whether any file of a version has changed or gone since it was first read."""

    version: WeightVersion

    def run(self, worker: "Worker", scheduler: "Scheduler | None") -> bool:
        return worker.updater.files_changed(self.version)
