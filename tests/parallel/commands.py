"""Commands for the tests of the command path. Ranks import this module too."""

import os
import signal
from pathlib import Path

from core.engine.commands import Command
from core.errors import CoreError

NOTES = []


class Note(Command, frozen=True):
    """Adds to a list in each rank's memory, and returns that list and what the rank is."""

    text: str = ""

    def run(self, worker, scheduler):
        NOTES.extend(self.text.split())
        return [NOTES, worker.rendezvous.rank, scheduler is not None, os.getpid()]


class SumRanks(Command, frozen=True):
    """A collective on the group that steps use, so it goes wrong unless all are between steps."""

    def run(self, worker, scheduler):
        import torch

        from core import ops

        groups = worker.meta_model.planned.context.groups
        group = groups.stages if groups.stages.size > 1 else groups.experts
        return ops.all_gather(torch.tensor([group.rank + 1.0]), group).sum().item()


class Refuse(Command, frozen=True):
    rank: int

    def run(self, worker, scheduler):
        if worker.rendezvous.rank == self.rank:
            raise CoreError(f"Rank {self.rank} says no.")


class CrashOnce(Command, frozen=True):
    marker: str

    def run(self, worker, scheduler):
        if scheduler and not Path(self.marker).exists():
            Path(self.marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return NOTES
