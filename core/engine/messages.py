"""What the front end and an engine in another process say to each other."""

from msgspec import Struct

from core.loading.source import ModelSource
from core.scheduler.messages import NewRequest, Update


class Start(Struct, tag=True):
    settings: str
    """As JSON."""
    source: ModelSource


class Add(Struct, tag=True):
    requests: list[NewRequest]


class Abort(Struct, tag=True):
    ids: list[int]


class Ready(Struct, tag=True):
    max_model_len: int


class Updates(Struct, tag=True):
    updates: list[Update]


class Failed(Struct, tag=True):
    reason: str


ToEngine = Start | Add | Abort
FromEngine = Ready | Updates | Failed
