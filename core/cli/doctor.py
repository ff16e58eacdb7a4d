"""`core doctor`. It imports no torch and opens no device, so it works where they do not."""

import json
import platform
import shutil
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace

from core.errors import printable, summarize
from core.log import size
from core.plugins import Finding, NotApplicableError, PlatformEntry, Registry
from core.plugins.environment import torch_build
from core.plugins.faults import FAILURES
from core.settings.base import ReportSettings

SHARED_MEMORY = "/dev/shm"


def run(settings: ReportSettings, registry: Registry) -> int:
    findings = [*_host(), *_plugins(registry)]
    for entry in sorted(registry.platforms.values(), key=lambda entry: -entry.priority):
        findings += _platform(entry)
    healthy = all(finding.level != "fault" for finding in findings)
    if settings.as_json:
        print(json.dumps({"ok": healthy, "findings": [*map(asdict, findings)]}, indent=2))
    else:
        for finding in findings:
            print(printable(f"{finding.level:<9}{finding.topic}: {finding.detail}"))
            if finding.fix:
                print(printable(f"{'':<9}fix: {finding.fix}"))
    return int(not healthy)


def _host() -> Iterator[Finding]:
    python = Finding("python", platform.python_version())
    if sys.version_info.releaselevel != "final":
        detail = f"{python.detail} is a pre-release, and those have crashed Triton's compiler"
        python = Finding("python", detail, "warning", "Install a final release of Python.")
    yield python
    if build := torch_build():
        yield Finding("torch", str(build))
    else:
        yield Finding("torch", "is not installed", "fault", "Install the build for your device.")
    try:
        total = shutil.disk_usage(SHARED_MEMORY).total
    except OSError:
        total = 0
    if total >= 1 << 30:
        yield Finding("shared memory", f"{size(total)} in {SHARED_MEMORY}")
    else:
        yield Finding(
            "shared memory",
            f"{SHARED_MEMORY} has only {size(total)}, and collectives between GPUs need more",
            "warning",
            "Start the container with --ipc=host or --shm-size=16g.",
        )


def _plugins(registry: Registry) -> Iterator[Finding]:
    for plugin in registry.plugins:
        topic, faults = f"plugin {plugin.name}", plugin.all_errors()
        for fault in faults:
            detail = f"{plugin.distribution} is broken: {fault.problem}"
            yield Finding(topic, detail, "fault", fault.fix)
        if plugin.disabled:
            yield Finding(topic, f"{plugin.distribution}, left out by {plugin.disabled}")
        elif not faults:
            yield Finding(topic, plugin.distribution)


def _platform(entry: PlatformEntry) -> list[Finding]:
    topic = f"platform {entry.name}"
    try:
        found = list(entry.diagnose()) if entry.diagnose else [Finding("", entry.probe())]
    except NotApplicableError as error:
        return [Finding(topic, f"does not apply here: {error}")]
    except FAILURES as error:
        return [Finding(topic, summarize(error), "fault", "Fix that, or use another platform.")]
    return [replace(finding, topic=f"{topic} {finding.topic}".strip()) for finding in found]
