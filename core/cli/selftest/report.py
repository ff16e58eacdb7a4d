"""The report: plain text on standard output, and JSON in a file. Both grow case by case."""

import json
import platform
import subprocess
import sys
import time
from collections import Counter
from importlib.metadata import version
from textwrap import indent
from typing import Any

import msgspec

from core.cli.selftest.messages import Outcome, Result
from core.cli.selftest.settings import SelftestSettings
from core.errors import StartupError, printable, summarize

_LIBRARIES = ("transformers", "tokenizers", "numpy")
_DOCTOR_SECONDS = 120


class Report:
    """It begins with the machine's software and `core doctor`'s findings."""

    def __init__(self, settings: SelftestSettings) -> None:
        self._path, self._began = settings.as_json, time.monotonic()
        self._results: list[Result] = []
        self._header: dict[str, Any] = {
            "options": settings.model_dump(mode="json", include={"quick", "only", "emulate"}),
            "system": platform.platform(),
            "libraries": {name: version(name) for name in _LIBRARIES},
            "findings": [],
        }
        self._save(complete=False)  # so that a bad path is refused at once
        libraries = (f"{name} {number}" for name, number in self._header["libraries"].items())
        _print(f"core selftest{' --quick' * settings.quick} on {self._header['system']}")
        _print(", ".join(libraries))
        self._add_doctor(settings)

    def add(self, result: Result) -> None:
        self._results.append(result)
        first, _, rest = result.outcome.detail.partition("\n")
        _print(
            f"{result.outcome.status.upper()}  {result.name:<34}{result.seconds:>6.1f} s  {first}"
        )
        if rest:
            _print(indent(rest, " " * 6))
        self._save(complete=False)

    def finish(self) -> int:
        """Print the failures' logs and the totals, and return the exit status."""
        failures = [result for result in self._results if result.outcome.status == "fail"]
        for result in failures:
            if result.log:
                _print(f"\n--- {result.name}\n{result.log}")
        counts = Counter(result.outcome.status for result in self._results)
        _print(
            f"\n{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped, in "
            f"{time.monotonic() - self._began:.0f} s."
        )
        if failures:
            _print(f"Failed: {', '.join(result.name for result in failures)}")
        self._save(complete=True)
        return int(bool(failures))

    def _add_doctor(self, settings: SelftestSettings) -> None:
        """In a process of its own, since even asking a broken driver can crash or hang. A fault of
        the platform under test fails the `device` case, and one of another platform is only shown.
        """
        command = [sys.executable, "-P", "-m", "core", "doctor", "--json"]
        command += [f"--disable-plugin={name}" for name in settings.disable_plugin]
        command += [f"--plugins={','.join(settings.plugins)}"] if settings.plugins else []
        try:
            done = subprocess.run(command, capture_output=True, timeout=_DOCTOR_SECONDS)
            findings = self._header["findings"] = json.loads(done.stdout)["findings"]
        except (subprocess.TimeoutExpired, ValueError) as error:
            outcome = Outcome(f"`core doctor` gave no report: {summarize(error)}", "fail")
            self.add(Result("doctor", outcome, 0))
            return
        for finding in findings:
            level = "" if finding["level"] == "ok" else f"{finding['level'].upper()} "
            _print(f"{level}{finding['topic']}: {finding['detail']} {finding['fix']}".rstrip())
        _print("")
        faults = (each for each in findings if each["level"] == "fault")
        for fault in (each for each in faults if each["topic"].startswith("plugin ")):
            self.add(Result(fault["topic"].replace(" ", "/"), Outcome(fault["detail"], "fail"), 0))

    def _save(self, complete: bool) -> None:
        if not self._path:
            return
        results = [
            {
                "name": r.name,
                **msgspec.structs.asdict(r.outcome),
                "seconds": r.seconds,
                "log": r.log,
            }
            for r in self._results
        ]
        passed = complete and all(result["status"] != "fail" for result in results)
        document = {"ok": passed, "complete": complete, **self._header, "results": results}
        try:
            self._path.write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
        except OSError as error:
            raise StartupError(
                f"Cannot write {self._path}: {error.strerror}. Give --json another file."
            ) from None


def _print(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), flush=True)
