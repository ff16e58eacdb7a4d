"""Writes benchmark results. Paths are checked first, so that a long run is not wasted."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from core.errors import CoreError

Result = dict[str, Any]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CoreError(f"Cannot write {path}: {error.strerror}. Name another file.") from None


def check_writable(path: Path, dataset: Path | None) -> None:
    """Raise if the path cannot be written. An existing file is left intact."""
    with writing(path):
        existed = os.path.lexists(path)
        if dataset and path.exists() and path.samefile(dataset):
            raise CoreError(f"{path} holds the prompts. Name another file for the results.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
        if not existed:
            path.unlink()


def save(path: Path, results: list[Result]) -> None:
    with writing(path):
        path.write_text("".join(json.dumps(result) + "\n" for result in results))
