"""Writes a batch's output file, and reads it back to resume."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from core.errors import StartupError
from core_api.batch.lines import BatchLine
from core_api.errors import Json

_RECORD_PREFIX = b'{"id":"batch_req_'


class _Response(Struct):
    """The part of a result's `response` that resuming needs."""

    status_code: int


class _Record(Struct):
    """The part of a result that resuming needs."""

    id: str
    response: _Response | None


class ResultsFile:
    """The output file. Results are appended as they come, so an interrupted run loses none."""

    def __init__(self, path: Path, lines: list[BatchLine], overwrite: bool) -> None:
        self._path = path
        self._order = {line.id: line.number for line in lines}
        self._is_file = path.is_file() or not path.exists()  # a pipe cannot be resumed
        try:
            kept = self._successes() if path.is_file() and not overwrite else {}
            if self._is_file:
                self._replace(kept.values())
            self._file = path.open("ab")
        except OSError as error:
            raise self._unwritable(error) from None
        self.done = set(kept)

    def add(self, line: BatchLine, status: int | None, body: Json | msgspec.Raw) -> None:
        """`status` is None if the line was not a request. Unless it is 200, `body` is an error."""
        response = {"status_code": status, "request_id": line.id, "body": body} if status else None
        error = None
        if status != 200:
            assert isinstance(body, dict)
            message = f"Line {line.number}: {body['error']['message']}"
            code = "invalid_request" if status else "invalid_line"
            error = {"code": code, "message": message, "line": line.number}
        record = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        try:
            self._file.write(msgspec.json.encode(record) + b"\n")
            self._file.flush()
        except OSError as failure:
            raise self._unwritable(failure) from None

    def close(self) -> None:
        try:
            self._file.close()  # it writes again whatever a failed `add` left in the buffer
        except OSError as error:
            raise self._unwritable(error) from None

    def sort(self) -> None:
        """Rewrite the file in the order of the input."""
        if self._is_file:
            try:
                records = self._path.read_bytes().splitlines(keepends=True)
                self._replace(sorted(records, key=lambda text: self._order[_decode(text).id]))
            except OSError as error:
                raise self._unwritable(error) from None

    def _successes(self) -> dict[str, bytes]:
        """Return an earlier run's successful results. Its failed lines will run again."""
        kept = {}
        with self._path.open("rb") as file:
            for number, text in enumerate(file, 1):
                try:
                    record = _decode(text)
                except (msgspec.MsgspecError, UnicodeError):
                    truncated = not text.endswith(b"\n") and _RECORD_PREFIX.startswith(
                        text[: len(_RECORD_PREFIX)]
                    )
                    if truncated or not text.strip():
                        continue
                    raise self._cannot_resume(number, "is not a result") from None
                if record.response and record.response.status_code == 200:
                    if record.id not in self._order:
                        raise self._cannot_resume(
                            number, "answers another request or another model"
                        )
                    kept[record.id] = text.rstrip() + b"\n"
        return kept

    def _replace(self, records: Iterable[bytes]) -> None:
        target = self._path.resolve()
        temporary = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            with temporary.open("wb") as file:
                file.writelines(records)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)

    def _cannot_resume(self, number: int, problem: str) -> StartupError:
        return StartupError(
            f"Cannot resume: line {number} of {self._path} {problem}. Choose another -o, or "
            "discard the file with --overwrite."
        )

    def _unwritable(self, error: OSError) -> StartupError:
        return StartupError(f"Cannot write {self._path}: {error.strerror}. Fix that, or change -o.")


def _decode(text: bytes) -> _Record:
    return msgspec.json.decode(text, type=_Record)
