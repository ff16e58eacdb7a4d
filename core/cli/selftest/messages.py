"""What the command and its workers send each other."""

from enum import IntEnum
from typing import Any, Literal

from msgspec import Struct


class Stage(IntEnum):
    """Stages run in this order, and the cases within one run in parallel."""

    DEVICE = 0
    KERNELS = 1
    SERVING = 2
    TIMING = 3
    """Its cases run one at a time, with the device to themselves."""


class Case(Struct, frozen=True):
    """One line of the report."""

    name: str
    stage: Stage
    check: str
    """A `module:function` of this package, which takes a `Session` and this case."""
    model: str = ""
    format: str = ""
    """The names of a `ModelCase` and of a `FormatCase`. With no format, weights are in bf16."""
    settings: dict[str, Any] = {}
    """Keywords for `core.LLM`."""


class Job(Struct, frozen=True):
    """A case, with all that a worker needs to run it."""

    case: Case
    settings: str
    """The `SelftestSettings`, as JSON."""
    scratch: str
    log: str
    """The file that takes the output of the worker and its children during the case."""
    jobs: int
    """How many workers share the host."""
    tried: list[str]
    """The kernels that earlier cases have tried."""


class Outcome(Struct):
    """What a check found."""

    detail: str
    """Its first line goes beside the case's name, and any others below it."""
    status: Literal["pass", "fail", "skip"] = "pass"
    figures: dict[str, Any] = {}
    """For the JSON report."""


class Result(Struct):
    """A case that has ended."""

    name: str
    outcome: Outcome
    seconds: float
    log: str = ""
    """The end of its output, if it failed."""


class Plan(Struct):
    """The figures of the first case, which opens the device and lists the other cases."""

    cases: list[Case]
    jobs: int
    kernels: list[str]
    """Every kernel that is declared for the platform."""
    on_host: bool
    """Whether the device is the host's processor."""
