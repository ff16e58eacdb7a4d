"""Decides what the ranks must do to sleep, wake and change weights, for `LLM` and `AsyncLLM`."""

import hashlib
import logging
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from msgspec.structs import replace

from core.engine.commands import CallRanks, CommandError
from core.engine.rollouts.commands import (
    MEMORY_TAGS,
    ApplyWeights,
    CheckWeights,
    ForgetPrefixes,
    HaveFilesChanged,
    SetSleep,
    StageWeights,
    WeightVersion,
)
from core.errors import CoreError, EngineDeadError, InvalidRequestError, printable
from core.frontend.request_state import RequestState
from core.frontend.rollouts.update_files import UpdateFiles, Weights, open_update
from core.loading.source import ModelSource
from core.plugins import Registry
from core.settings import EngineSettings

log = logging.getLogger(__name__)

_TAGS = ("weights", "kv_cache", "scheduling")


@dataclass(frozen=True)
class Update:
    """A version of the weights, with the files that it needs."""

    version: WeightVersion
    files: tuple[UpdateFiles, ...] = ()
    salt: bytes = b""
    """Joins the salt of its requests, so that they match no page of other weights in any tier."""


class RolloutControl:
    """Owns which version of the weights is served, and which memory is released.

    Its methods block, and must be called one at a time. `sleep` and `apply` need an engine in which
    no request is running.
    """

    def __init__(
        self,
        call: CallRanks,
        stop: Callable[[str], None],
        source: ModelSource,
        settings: EngineSettings,
        registry: Registry,
    ) -> None:
        """`stop` ends the engine for good, with a reason."""
        self._call, self._stop = call, stop
        self._source, self._settings, self._registry = source, settings, registry
        self._current, self._salt = Update(WeightVersion()), b""
        self._released = frozenset[str]()
        self._paused = self._weights_lost = False

    @property
    def is_sleeping(self) -> bool:
        return self._paused or self._weights_lost

    @property
    def sleep_state(self) -> str:
        """The label of vLLM's metric `vllm:engine_sleep_state`."""
        if self._weights_lost:
            return "discard_all"
        return "weights_offloaded" if self._released else "awake"

    def reset_prefix_cache(self) -> None:
        """Change the salt of every later request, so that nothing cached before can match it in
        any tier. The salt is random, since a tier may outlive this process.

        Servers that transfer pages must keep the same salt, so theirs empty the device's cache.
        Unlike the other methods, this may be called at any time.
        """
        if self._settings.kv_transfer_config:
            self._call(ForgetPrefixes(), None, ())
        else:
            self._salt = secrets.token_bytes(16)

    def add_salt(self, states: Iterable[RequestState]) -> None:
        for state in states if self._salt else ():
            salt = state.requests[0].salt + self._salt
            state.requests = [replace(request, salt=salt) for request in state.requests]

    def check_awake(self) -> None:
        if self._paused:
            raise InvalidRequestError("The engine is asleep. Call wake_up() first.")
        if self._weights_lost:
            raise InvalidRequestError(
                "Sleep level 2 discarded the weights, and their files have changed since. Call "
                "update_weights() first."
            )

    def check_level(self, level: int) -> None:
        if level not in (0, 1, 2):
            raise InvalidRequestError(f"level should be 0, 1 or 2, not {level!r}.", "level")
        if level and not self._settings.enable_sleep_mode:
            message = f"Sleep level {level} releases memory. Start with --enable-sleep-mode."
            raise InvalidRequestError(message, "level")

    def sleep(self, level: int) -> None:
        self.check_level(level)
        if level:
            before = self._released
            self._weights_lost |= level == 2
            try:
                self._set_released(MEMORY_TAGS)
            except CommandError:  # as when one rank has no room for its backup
                self._set_released(before)
                raise
        self._paused = True

    def wake_up(self, tags: Sequence[str] | None) -> None:
        """Requests run again once no memory is released. Weights that level 2 discarded, and that
        no update has replaced by then, are read from their files."""
        tags = [tags] if isinstance(tags, str) else tags or _TAGS
        if unknown := [tag for tag in tags if tag not in _TAGS]:
            message = f"tags may be {', '.join(_TAGS)}, and not {unknown[0]!r}."
            raise InvalidRequestError(message, "tags")
        if self._released & set(tags):
            self._set_released(self._released - set(tags))
        if self._released:
            return
        if self._weights_lost:
            try:
                self._call(ApplyWeights(self._current.version), None, ())
                self._weights_lost = False
            except CommandError as error:
                if not any(self._call(HaveFilesChanged(self._current.version), None, ())):
                    raise  # as for lack of memory, so the call may be repeated
                # A trainer may have written the next version over them.
                log.warning("%s The engine sleeps on until update_weights.", printable(str(error)))
        self._paused = False

    def open(self, weights: Weights) -> UpdateFiles:
        """Find or write the files of an update. Unlike the rest, this may be called at any time."""
        with _refusing():
            if self._source.container:
                raise CoreError(
                    f"The engine started from a {self._source.container} file. Start from "
                    "safetensors, with -q to quantise each update."
                )
            if self._source.pooling and self._source.pooling.dense:
                raise CoreError("A model with Dense modules takes no updates. Restart the engine.")
            return open_update(weights, self._source, self._settings, self._registry)

    def stage(self, files: UpdateFiles, partial: bool) -> Update:
        """Have every rank check and load an update, or else raise. Requests may be running."""
        with _refusing():
            update = self._following(files, partial)
            try:
                if update.version.includes_start and not self._source.shards:
                    raise CoreError("Dummy weights need a whole update before a partial one.")
                by_rank = self._call(CheckWeights(update.version), None, ())
                if unused := sorted(set.intersection(*map(set, by_rank))):
                    more = f", and {len(unused) - 1} more of its tensors" * (len(unused) > 1)
                    raise CoreError(f"The model has no use for {unused[0]}{more}.")
                self._call(StageWeights(update.version), None, ())
            except CoreError:
                self.discard(update)
                raise
        return update

    def discard(self, update: Update) -> None:
        """Drop an update that is staged."""
        update.files[0].delete()
        with suppress(EngineDeadError):
            self._call(StageWeights(None), None, ())

    def apply(self, update: Update) -> int:
        """Serve a staged update, and return its number."""
        try:
            if "weights" in self._released:
                self._set_released(self._released - {"weights"})
        except CommandError:
            self.discard(update)
            raise
        try:
            self._call(ApplyWeights(update.version), "weights", ())
        except CommandError as error:  # only after a crash, since every rank had staged it
            self._stop(
                reason := f"The engine stopped, since its ranks' weights may differ. {error}"
            )
            raise EngineDeadError(reason) from None
        self._salt = update.salt
        previous, self._current, self._weights_lost = self._current, update, False
        for files in previous.files:
            if files not in update.files:
                files.delete()
        log.info("Serving version %d of the weights.", update.version.number)
        return update.version.number

    def close(self) -> None:
        for files in self._current.files:
            files.delete()

    def _following(self, newest: UpdateFiles, partial: bool) -> Update:
        """Return the next version. A partial one keeps the older files that it still needs."""
        files, replaced, current = [newest], set(newest.names or ()), self._current
        for older in current.files if partial else ():
            if older.names is None or not older.names <= replaced:
                files.append(older)
                replaced |= older.names or set()
        includes_start = partial and current.version.includes_start
        stamps = [each.stamps for each in files]
        version = WeightVersion(current.version.number + 1, stamps, includes_start)
        salt = hashlib.sha256(newest.identity + current.salt * partial).digest()
        return Update(version, (*files,), salt)

    def _set_released(self, tags: frozenset[str]) -> None:
        # It is kept last, so that a restart loads the weights before it releases their memory.
        self._call(SetSleep(tags, self._weights_lost), "sleep" if tags else None, ["sleep"])
        self._released = tags


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except EngineDeadError:
        raise
    except CoreError as error:
        message = f"The update is refused, and the weights are unchanged. {error}"
        raise InvalidRequestError(printable(message), "weights") from None
