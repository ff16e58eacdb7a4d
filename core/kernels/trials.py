"""Tries kernels in a child process, where a crash or a hang costs only that kernel."""

import signal
from contextlib import AbstractContextManager
from typing import Any

import msgspec

from core.errors import StartupError
from core.ipc import heartbeat
from core.ipc.process import Child, describe_exit
from core.kernels.compatibility import trial_sizes
from core.kernels.messages import (
    UNIMPORTABLE,
    SizeClass,
    TrialGroup,
    TrialRequest,
    TrialSetup,
    Verdict,
)
from core.kernels.size_classes import size_classes
from core.kernels.verdicts import VerdictCache
from core.ops import Site
from core.platforms import Platform
from core.plugins import Kernel
from core.settings import EngineSettings

START_DEADLINE = 300.0
_KERNEL_FAULTS = (signal.SIGSEGV, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
"""Any other death, as from a full disk or a lack of memory, may pass, and so is not remembered."""


def _class_path(instance: object) -> str:
    return f"{type(instance).__module__}:{type(instance).__qualname__}"


def _request(kernel: Kernel, site: Site, **options: Any) -> TrialRequest:
    spec = (_class_path(site.spec), msgspec.json.encode(site.spec))
    return TrialRequest(site.op.path, *spec, kernel.load, kernel.repack, **options)


class TrialRunner:
    """The client of the trial process. It starts the process for the first verdict that is not
    cached, and restarts it after any failure, which may have left it corrupt."""

    def __init__(self, platform: Platform, group: TrialGroup | None = None) -> None:
        self._platform = platform
        settings = platform.settings.model_dump_json(include=set(EngineSettings.model_fields))
        self._deadline = platform.trial_deadline
        self._setup = TrialSetup(_class_path(platform), settings, platform.place, group)
        tuning = platform.settings.plugin_settings or ""  # which kernels may read
        fingerprint = f"{platform.fingerprint()}{tuning}{group.devices if group else ''}"
        self._cache = VerdictCache(platform.settings.cache_dir, fingerprint)
        self._child: Child[Verdict] | None = None

    def judge(self, kernel: Kernel, site: Site, timed: bool) -> Verdict:
        """Return the kernel's verdict for the site, from the cache or from a new trial."""
        trial = self._trial_request(kernel, site, timed)
        with heartbeat.excused(), self._cache.lock(trial, START_DEADLINE + self._deadline):
            if verdict := self._cache.get(trial):
                return verdict
            verdict = self._run(trial)
            self._cache.put(trial, verdict)
        if verdict.fault and not verdict.fault.startswith(UNIMPORTABLE):
            self.close()
        return verdict

    def timing_lock(self, seconds: float) -> AbstractContextManager[None]:
        """Keep other replicas from timing kernels, after waiting up to `seconds` for them."""
        return self._cache.lock(None, seconds)

    def tune(self, kernel: Kernel, site: Site, size: SizeClass, seconds: float) -> str | None:
        """Have the platform tune the kernel at one size. Returns why that failed, or None."""
        return self._run(_request(kernel, site, timed=(size,), tuning_seconds=seconds)).fault

    def close(self) -> None:
        if self._child:
            self._child.stop()
            self._child = None

    def _trial_request(self, kernel: Kernel, site: Site, timed: bool) -> TrialRequest:
        sizes = trial_sizes(kernel, site.spec, self._platform)
        classes = size_classes(site.op, self._platform) if timed else ()
        return _request(kernel, site, sizes=sizes, timed=classes)

    def _await_verdict(self, child: Child[Verdict]) -> Verdict:
        return child.channel.receive(self._deadline)

    def _run(self, trial: TrialRequest) -> Verdict:
        child = self._child or self._start()
        try:
            child.channel.send(trial)
            return self._await_verdict(child)
        except TimeoutError:
            return Verdict(f"did not finish in {self._deadline:g} s", cacheable=False)
        except EOFError:
            status = child.exit_status()
            return Verdict(
                f"its process {describe_exit(status)}", cacheable=-status in _KERNEL_FAULTS
            )

    def _start(self) -> Child[Verdict]:
        self._child = child = Child[Verdict]("core.kernels.trial_process", Verdict)
        try:
            child.channel.send(self._setup)
            if fault := child.channel.receive(START_DEADLINE).fault:
                raise StartupError(f"The process for kernel trials cannot open the device: {fault}")
        except (EOFError, TimeoutError):
            raise StartupError(
                f"The process for kernel trials {describe_exit(child.exit_status())} while it "
                "opened the device, before any kernel ran. Its own error is above."
            ) from None
        return child
