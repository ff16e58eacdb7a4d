"""The messages between the engine and the process that runs its kernel trials."""

from msgspec import Struct

from core.parallel import Place

UNIMPORTABLE = "cannot be imported"
"""The start of the only fault after which the trial process can be used again."""


class TrialGroup(Struct, frozen=True):
    """How a trial process finds those of the other ranks, for a trial that takes them all."""

    rank: int
    devices: tuple[str, ...]
    """Each rank's host and device."""
    key: str
    """The prefix of this trial's keys in the replica's store."""
    store: tuple[str, int]
    address: str
    """Where this rank may listen."""


class TrialSetup(Struct, tag=True):
    """The first message, which tells the process what platform to open."""

    platform: str
    settings: str
    """The engine's settings, as JSON."""
    place: Place
    group: TrialGroup | None = None


class SizeClass(Struct, frozen=True):
    """A range of step sizes, from above the previous class up to `limit`."""

    limit: int
    decoding: bool
    """Whether the limit counts decoding requests. Otherwise it counts tokens."""

    def __str__(self) -> str:
        return f"{self.limit} {'decodes' if self.decoding else 'tokens'}"


class TrialRequest(Struct, tag=True):
    """A request to try one kernel on one spec. Code is named by "module:attribute" paths."""

    op: str
    spec_class: str
    spec: bytes
    load: str
    repack: str | None
    sizes: tuple[int, ...] = ()
    timed: tuple[SizeClass, ...] = ()
    """The sizes at which to time a kernel that passes."""
    tuning_seconds: float = 0
    """If not 0, the kernel is not tried, but tuned at the `timed` size for about that long."""


class Verdict(Struct, frozen=True):
    """The result of a trial."""

    fault: str | None = None
    """Why the kernel failed, or None if it passed."""
    cacheable: bool = True
    """False if the same trial may end differently later, as after running out of memory."""
    seconds: tuple[float, ...] = ()
    """Its time at each of the `timed` sizes, if its op has a workload."""
    layout: str = ""
    """For a timed kernel: equal for those that keep their weight or their cache alike."""
    packages: tuple[str, ...] = ()
    """The top-level packages that the trial process had imported."""
