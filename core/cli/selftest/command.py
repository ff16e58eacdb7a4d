"""Runs the stages in order. It imports no torch, so that it outlives whatever a device does."""

import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from core.cli.selftest.messages import Case, Outcome, Plan, Result, Stage
from core.cli.selftest.pool import WorkerPool
from core.cli.selftest.report import Report
from core.cli.selftest.settings import SelftestSettings
from core.errors import StartupError, suggest
from core.plugins import Registry

_DEVICE = Case("device", Stage.DEVICE, "table:plan")


def run(settings: SelftestSettings, registry: Registry) -> int:
    report = Report(settings)
    with _scratch(settings.cache_dir) as scratch, closing(WorkerPool(settings, scratch)) as pool:
        (device,) = pool.run([_DEVICE], jobs=1)
        figures, device.outcome.figures = device.outcome.figures, {}
        report.add(device)
        if device.outcome.status == "fail":
            return report.finish()
        plan = msgspec.convert(figures, Plan)
        cases = _selected(plan.cases, settings.only)
        pool.survives_failures = plan.on_host
        for stage in Stage:
            jobs = 1 if stage is Stage.TIMING else settings.jobs or plan.jobs
            for result in pool.run([case for case in cases if case.stage is stage], jobs):
                pool.tried.update(result.outcome.figures.get("kernels", ()))
                report.add(result)
        if plan.kernels and not settings.only:
            report.add(_coverage(plan.kernels, pool.tried))
    return report.finish()


@contextmanager
def _scratch(cache_dir: Path) -> Iterator[Path]:
    """A temporary folder. Its cache links to the user's, but has no verdicts: trials must really
    run, and ones that are timed on a shared device must not choose the kernels of a later start."""
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        with TemporaryDirectory(prefix="core-selftest-", ignore_cleanup_errors=True) as folder:
            (cache := Path(folder, "cache")).mkdir()
            for entry in cache_dir.glob("*"):
                if entry.name != "verdicts":
                    (cache / entry.name).symlink_to(entry.resolve())
            yield Path(folder)
    finally:
        signal.signal(signal.SIGTERM, before)


def _selected(cases: list[Case], globs: list[str]) -> list[Case]:
    names = [case.name for case in cases]
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in names):
            raise StartupError(
                f"--only {glob!r} matches no case.{suggest(glob, names)} There are "
                f"{', '.join(names)}."
            )
    return [case for case in cases if any(fnmatchcase(case.name, glob) for glob in globs or "*")]


def _coverage(declared: list[str], tried: set[str]) -> Result:
    outcome = Outcome(f"all {len(declared)} of this platform's kernels were tried")
    if missed := sorted({*declared} - tried):
        detail = f"{len(missed)} of {len(declared)} fit no model here: {', '.join(missed)}"
        outcome = Outcome(detail, "skip")
    return Result("kernels/coverage", outcome, 0)
