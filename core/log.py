"""Logging set-up. Plugins log through `logging.getLogger("core.<name>")`."""

import json
import logging
from datetime import UTC, datetime


class _JsonFormatter(logging.Formatter):
    """Writes a record as one JSON object, with the entries of its `fields` attribute, if any."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(level: str, format: str = "text") -> None:
    """Send Core's records to standard error, unless the application handles logging itself."""
    logger = logging.getLogger("core")
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
        handler.setFormatter(_JsonFormatter() if format == "json" else text)
        logger.addHandler(handler)


def size(count: float) -> str:
    """A number of bytes as text, such as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
