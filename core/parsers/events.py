"""The events that `OutputParser` emits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    """The next part of the model's reasoning."""

    text: str


@dataclass(frozen=True)
class Content:
    """The next part of the answer's text."""

    text: str


@dataclass(frozen=True)
class CallStart:
    """The start of a call to the named tool."""

    name: str


@dataclass(frozen=True)
class CallArguments:
    """The next part of the current call's arguments.

    The parts join to a JSON object, or to the start of one if the model did not finish the call.
    """

    text: str


Event = Reasoning | Content | CallStart | CallArguments
