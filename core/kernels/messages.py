"""What passes between the engine and the process that runs its trials."""

from msgspec import Struct

from core.parallel import Place

UNIMPORTABLE = "cannot be imported"
"""How the one fault begins after which the process is still sound."""


class TrialSetup(Struct, tag=True):
    platform: str
    settings: str
    """As JSON."""
    place: Place


class TrialRequest(Struct, tag=True):
    op: str
    spec: bytes
    load: str
    repack: str | None
    timed: bool = False


class Verdict(Struct, frozen=True):
    fault: str | None = None
    lasting: bool = True
    """False if the same trial may end otherwise tomorrow, as after running out of memory."""
    seconds: float = 0
