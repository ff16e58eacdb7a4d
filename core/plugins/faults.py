"""What is wrong with a plugin, and what to do about it."""

import traceback

from core.errors import CoreError, printable, summarize

FAILURES = (Exception, SystemExit)
"""The exceptions that break only the plugin that raised them. Ctrl-C is not among them."""


class PluginError(CoreError):
    """A problem with a plugin, together with the fix to suggest."""

    def __init__(self, problem: str, fix: str) -> None:
        self.problem, self.fix = printable(problem).rstrip("."), printable(fix)
        super().__init__(f"{self.problem}{'' if self.problem.endswith('?') else '.'} {self.fix}")

    @classmethod
    def of(cls, doing: str, error: BaseException) -> "PluginError":
        """Describe an exception that a plugin's code raised."""
        if isinstance(error, PluginError):
            return error
        fix = "Upgrade the plugin, or tell its author."
        missing = error.name or "" if isinstance(error, ImportError) else ""
        if missing.partition(".")[0] == "core":
            fix = "Import only what Core's docs/api.md lists, or upgrade Core."
        elif missing and isinstance(error, ModuleNotFoundError):
            fix = f"Install the package that provides {missing}, or reinstall the plugin."
        return cls(f"{doing} raised {summarize(error).rstrip('.: ')}{_location(error)}", fix)


def _location(error: BaseException) -> str:
    """The plugin's own line: the first that ran in a module's body, or in a hook."""
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.name == "<module>" or frame.name.startswith("core_"):
            return f", at {frame.filename}:{frame.lineno}"
    return ""
