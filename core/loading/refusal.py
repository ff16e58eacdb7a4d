"""Gathers all that stands between a checkpoint and a start, so that one refusal names it all."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from core.errors import StartupError, UnsupportedModelError

_P = ParamSpec("_P")
_T = TypeVar("_T")

_MOST_LISTED = 10
_SENTENCE_END = re.compile(r"(?<=\.) ")
_INDEX = re.compile(r"\.\d+\b")  # of a layer or an expert, in a tensor's name


def cause(error: StartupError) -> str:
    """An error's first sentence, which says what is wrong. The others say what to do about it."""
    return _SENTENCE_END.split(str(error))[0]


class RefusalError(StartupError):
    """The refusal of a model for several obstacles, each of which is an error of its own."""

    def __init__(self, model: str, obstacles: list[StartupError]) -> None:
        self.obstacles = obstacles
        final = [each for each in obstacles if isinstance(each, UnsupportedModelError)]
        lines = [str(each) for each in final]
        for each in (each for each in obstacles if each not in final):
            lines.append(cause(each) if final else str(each))
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"And {len(lines) - _MOST_LISTED} more."]
        heading = f"{model} cannot start, for {len(obstacles)} reasons:"
        self.lines = [heading, *(f"- {line}" for line in lines)]
        super().__init__("\n".join(self.lines))


class Obstacles:
    """The errors of a model's checks, which all run although one has failed."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._found: dict[str, StartupError] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, error: StartupError) -> None:
        """An error that differs from an earlier one only in its layer is left out."""
        for each in error.obstacles if isinstance(error, RefusalError) else [error]:
            self._found.setdefault(_INDEX.sub("", str(each)), each)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Keep a StartupError of the block, and go on after it."""
        try:
            yield
        except StartupError as error:
            self.add(error)

    def check(self, function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        """The function's result, or None if it found an obstacle."""
        with self.checking():
            return function(*args, **kwargs)
        return None

    def refuse(self) -> None:
        """Raise the obstacles, if there are any. A single one is raised as it is."""
        if found := list(self._found.values()):
            raise found[0] if len(found) == 1 else RefusalError(self._model, found)
