"""Commands that the front end runs on every rank between two steps, like vLLM's `collective_rpc`.

A command goes to each leader, which finishes its steps in flight and passes it to its followers.
So every rank runs it after the same step. Each rank then replies to the supervisor.
"""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec
from msgspec import Struct

from core.errors import CoreError, summarize

if TYPE_CHECKING:
    from core.engine.start import Worker
    from core.scheduler.scheduler import Scheduler


class CommandError(CoreError):
    """A rank refused a command, or could not finish it. Other ranks may have run it."""


class Command(Struct, frozen=True):
    """The base class of commands, whose fields are their arguments.

    The front end imports a command's module, so that module must import torch only within `run`.
    """

    waits_for_loads: ClassVar[bool] = True
    """Whether the KV connectors must first finish filling pages. No step runs while they do, so a
    command that leaves the cache alone should not wait."""

    def run(self, worker: "Worker", scheduler: "Scheduler | None") -> Any:
        """Do the work on one rank, and return plain data. Only a leader has a `scheduler`.

        This runs on the rank's stream, with no step in flight, and may use collectives. Raise
        CoreError to refuse: the rank serves on. Any other exception restarts the replica.
        """
        raise NotImplementedError


CallRanks = Callable[[Command, str | None, Sequence[str]], list[Any]]
"""Runs a command as `ReplicaPool.call` does, and waits for the ranks' results."""


class Call(Struct, tag=True):
    """A command as it is sent to a rank."""

    command: str
    """The module and name of its class."""
    arguments: bytes

    @classmethod
    def pack(cls, command: Command) -> Self:
        kind = type(command)
        return cls(f"{kind.__module__}:{kind.__qualname__}", msgspec.msgpack.encode(command))

    def unpack(self) -> Command:
        kind = resolve_name(self.command)
        assert issubclass(kind, Command)
        command: Command = msgspec.msgpack.decode(self.arguments, type=kind)
        return command


class Reply(Struct, tag=True):
    """One rank's result of a command, or its reason for refusing."""

    value: Any = None
    error: str | None = None

    def result(self) -> Any:
        if self.error is not None:
            raise CommandError(self.error)
        return self.value


def run_command(worker: "Worker", command: Command, scheduler: "Scheduler | None" = None) -> Reply:
    """Run a command on this rank, once its device has finished all earlier work."""
    reply = Reply()

    def run() -> None:
        try:
            reply.value = command.run(worker, scheduler)
        except CoreError as error:
            reply.error = summarize(error)

    worker.model_runner.run_on_stream(run)
    return reply
