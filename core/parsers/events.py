"""What a model's output is made of."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class CallArguments:
    """The next piece of the latest call's arguments.

    The pieces join to a JSON object, or to the start of one if the model broke the call off.
    """

    text: str


Event = Reasoning | Content | CallStart | CallArguments
