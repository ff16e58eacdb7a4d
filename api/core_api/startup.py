"""Start-up steps that `core serve` and `core run-batch` share."""

import os
import resource
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from core import AsyncLLM
from core.settings import EngineSettings


def start_engine(settings: EngineSettings) -> AsyncLLM:
    # transformers imports torch if it can find it, which costs seconds and hundreds of megabytes.
    # This process needs only tokenizers and configs.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    return AsyncLLM(**settings.model_dump(include=set(EngineSettings.model_fields)))


def raise_file_limit() -> None:
    """Raise the soft limit on open files to the hard one. The usual 1,024 is soon reached."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def exit_on_sigterm(status: int) -> None:
    def on_signal(*_: object) -> NoReturn:
        raise SystemExit(status)

    signal.signal(signal.SIGTERM, on_signal)
