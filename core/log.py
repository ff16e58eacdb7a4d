"""Logging set-up. Plugins log through `logging.getLogger("core.<name>")`."""

import logging


def configure(level: str) -> None:
    """Send Core's records to standard error, unless the application handles logging itself."""
    logger = logging.getLogger("core")
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)


def size(count: float) -> str:
    """A number of bytes as text, such as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
