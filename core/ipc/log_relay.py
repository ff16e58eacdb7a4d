"""Keeps a lost log from harming a server."""

import faulthandler
import fcntl
import json
import os
import select
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

_STDERR = 2
_BACKLOG_BYTES = 1 << 20
_STALL_SECONDS = 0.5


@contextmanager
def relayed_stderr(as_json: bool = False) -> Iterator[None]:
    """Make writes to standard error succeed at once, here and in child processes.

    A thread relays them, and drops whatever a closed pipe, a stalled reader or a full disk will not
    take. A terminal is left alone, so that progress bars work. With `as_json`, a line that is not
    a JSON record, such as a library's warning, is made into one.
    """
    if os.isatty(_STDERR):
        yield
        return
    target = os.dup(_STDERR)
    reading, writing = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _BACKLOG_BYTES)
    os.dup2(writing, _STDERR)
    os.close(writing)
    faulthandler.enable(target)  # a crash of this process ends the relay too
    relay = threading.Thread(
        target=_relay, args=(reading, target, as_json), name="core-log", daemon=True
    )
    relay.start()
    try:
        yield
    finally:
        faulthandler.enable(_STDERR)
        os.dup2(target, _STDERR)
        relay.join(_STALL_SECONDS)  # a child that is still alive keeps the pipe open


def _relay(source: int, target: int, as_json: bool) -> None:
    poller, stalled = select.poll(), False
    poller.register(target, select.POLLOUT)
    with os.fdopen(source, "rb") as pipe:
        for data in iter(partial(pipe.readline if as_json else pipe.read1, _BACKLOG_BYTES), b""):
            data = _json_record(data) if as_json else data
            for start in range(0, len(data), select.PIPE_BUF):  # what any pipe with room takes
                stalled = not poller.poll(0 if stalled else _STALL_SECONDS * 1000)
                if not stalled:
                    with suppress(OSError):
                        os.write(target, data[start : start + select.PIPE_BUF])
    os.close(target)


def _json_record(line: bytes) -> bytes:
    if line.startswith(b'{"time": '):
        return line
    now, text = datetime.now(UTC).isoformat(timespec="milliseconds"), line.decode(errors="replace")
    record = {"time": now, "level": "info", "logger": "stderr", "message": text.rstrip()}
    return json.dumps(record).encode() + b"\n"
