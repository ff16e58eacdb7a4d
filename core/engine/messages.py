"""The messages between a supervisor and its ranks, in the order in which they are first sent."""

from msgspec import Struct

from core.engine.add_message import Add
from core.engine.commands import Call, Reply
from core.engine.report import RankReport
from core.engine.weight_files import FileStamp
from core.loading.source import ModelSource
from core.messages import EngineOutput, SchedulerStats
from core.parallel.layout import Place


class Start(Struct, tag=True):
    """Tells a rank which model to load, and which part of it."""

    settings: str
    """The engine's settings, as JSON."""
    source: ModelSource
    rank: int
    """Its number within its replica."""
    place: Place
    address: str
    """Where the other ranks can reach this one."""
    secret: str
    quiet: bool
    """Whether another rank logs all that this one would."""
    weights: list[FileStamp] = []
    """At a restart: the files as they were at the first start."""


class Hello(Struct, tag=True):
    """A rank's list of its plugins, which must equal the front end's."""

    plugins: list[str]


class StoreAddress(Struct, tag=True):
    """Where a replica's rendezvous is. Rank 0 tells the supervisor, which tells the others."""

    address: str
    port: int


class Heartbeat(Struct, tag=True):
    """Shows that a rank is alive and, if `ticks` has changed, that it is making progress."""

    ticks: int


class Ready(Struct, tag=True):
    """Says that a rank has started, and with which limits and kernels."""

    max_model_len: int
    max_num_seqs: int
    pages: int
    """The size of the first cache group."""
    device: str
    kernels: dict[str, str]
    """The provider of each site's kernel."""
    kernel_fallbacks: int
    report: RankReport
    pages_by_group: dict[str, int] = {}
    image_refusal: str = ""
    weights: list[FileStamp] = []


class Abort(Struct, tag=True):
    """The ids of requests to drop."""

    ids: list[int]


class EngineOutputs(Struct, tag=True):
    """What a step added to requests, and the scheduler's counts after it."""

    outputs: list[EngineOutput]
    stats: SchedulerStats


class Failed(Struct, tag=True):
    """A rank's last message, with the error that stopped it."""

    reason: str
    traceback: str
    """Empty if the reason needs no more explaining."""


ToEngine = Start | StoreAddress | Add | Abort | Call
FromEngine = Hello | StoreAddress | Heartbeat | Ready | EngineOutputs | Reply | Failed
