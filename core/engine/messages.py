"""What a supervisor and its ranks say to each other, in the order in which they first say it."""

from msgspec import Struct

from core.loading.source import ModelSource
from core.messages import EngineOutput, EngineRequest, SchedulerStats
from core.parallel.layout import Place


class Hello(Struct, tag=True):
    plugins: list[str]


class Start(Struct, tag=True):
    settings: str
    """As JSON."""
    source: ModelSource
    rank: int
    """Within its replica."""
    place: Place
    address: str
    """Where the other ranks can reach this one."""
    secret: str
    quiet: bool
    """Whether another rank logs all that this one would."""


class StoreAddress(Struct, tag=True):
    """Where a replica's ranks meet. The first tells the supervisor, which tells the others."""

    address: str
    port: int


class Heartbeat(Struct, tag=True):
    ticks: int


class Ready(Struct, tag=True):
    max_model_len: int
    max_num_seqs: int
    pages: int
    device: str
    kernels: dict[str, str]
    """Each site's provider."""
    kernel_fallbacks: int


class Add(Struct, tag=True):
    """Every lane of a replica gets one whenever any does, so that all of them wake."""

    requests: list[EngineRequest]


class Abort(Struct, tag=True):
    ids: list[int]


class EngineOutputs(Struct, tag=True):
    updates: list[EngineOutput]
    load: SchedulerStats


class Failed(Struct, tag=True):
    reason: str
    traceback: str
    """Empty if the reason is the whole story."""


ToEngine = Start | StoreAddress | Add | Abort
FromEngine = Hello | StoreAddress | Heartbeat | Ready | EngineOutputs | Failed
