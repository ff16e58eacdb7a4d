"""The process in which cases run."""

import gc
import os
import resource
import sys
import traceback
from pathlib import Path
from pkgutil import resolve_name

from core.cli.selftest.messages import Job, Outcome
from core.cli.selftest.settings import SelftestSettings
from core.errors import CoreError, summarize
from core.ipc.process import connect_to_parent
from core.plugins import Registry
from core.settings import EngineSettings


def main() -> None:
    channel = connect_to_parent(Job)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        job = channel.receive()
        with Path(job.log).open("a") as log:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())
        try:
            outcome = _run(job)
        except Exception as error:
            if not isinstance(error, CoreError):
                traceback.print_exc()
            outcome = Outcome(summarize(error), "fail")
        gc.collect()  # an engine's memory is held by cycles
        channel.send(outcome)


def _run(job: Job) -> Outcome:
    settings = SelftestSettings.model_validate_json(job.settings)
    registry = Registry.discover(settings)
    _isolate(registry)
    from core.cli.selftest.session import Session

    # The platform opens before a check imports transformers, which may import a GPU's compiler.
    session = Session(job, settings, registry)
    return resolve_name(f"{__package__}.{job.case.check}")(session, job.case)


def _isolate(registry: Registry) -> None:
    """Ignore the variables that configure the user's own server, and download nothing."""
    kinds = [EngineSettings]
    if serve := registry.commands.get("serve"):
        kinds.append(registry.load(serve.settings))
    for name in {"config", *(name for kind in kinds for name in kind.model_fields)}:
        os.environ.pop(f"CORE_{name.upper()}", None)
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


if __name__ == "__main__":
    try:
        main()
    except EOFError:
        raise SystemExit(0) from None
