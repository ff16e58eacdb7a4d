"""One commit of a repository on the Hugging Face hub, and its copy in the local cache.

huggingface_hub downloads, retries and resumes. It sets no deadline for a lock that another process
holds, nor for all of its requests, so each download is watched here for progress.
"""

import logging
import os
import re
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_session,
    hf_hub_download,
    hf_hub_url,
    hf_raise_for_status,
    snapshot_download,
)
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from core.errors import StartupError, summarize

log = logging.getLogger(__name__)

CACHED_TIMEOUT = 5.0
"""Seconds for which a start waits on a silent hub when it has a cached copy to use instead."""
UNCACHED_TIMEOUT = 60.0
"""The same when it has none."""

_SMALL_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken")
_SMALL_FOLDERS = ("", "additional_chat_templates")
_MODULE_CONFIG = re.compile(r"\d+_\w+/config\.json")  # of a sentence-transformers module
_STOP_TOKENS = "generation_config.json"
_DOWNLOADS_AT_ONCE = 8
_POLL_SECONDS = 0.25


class _HiddenProgress(tqdm):
    """A progress bar that shows nothing, for the small files."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


class _StallError(Exception):
    """A download has made no progress within its deadline."""


class Snapshot:
    """A hub repository at one commit. Every file comes from that commit, whatever is pushed."""

    def __init__(self, name: str, cache: Path | None, timeout: float, commit: str = "") -> None:
        """Without a `commit`, call `resolve` first."""
        self.name, self.commit = name, commit
        self.listing: list[str] = []
        """The commit's files, if the hub has been asked."""
        self.unreachable: str | None = None
        """Why only the cache can be used, if so."""
        self._timeout = timeout
        self._revision: str | None = None
        self._cache = Path(cache or constants.HF_HUB_CACHE).resolve()
        try:
            self._storage = self._cache / repo_folder_name(repo_id=name, repo_type="model")
        except errors.HFValidationError:
            raise StartupError(
                f"{name!r} is neither a folder nor a hub name of the form owner/model."
            ) from None

    @property
    def folder(self) -> Path:
        return self._storage / "snapshots" / self.commit

    def resolve(self, revision: str | None) -> None:
        """Find the commit that --revision names and fetch its small files, or use the cache."""
        self._revision = revision
        cached = self._cached_commit()
        timeout = min(self._timeout, CACHED_TIMEOUT if cached else UNCACHED_TIMEOUT)
        try:
            info = HfApi().model_info(self.name, revision=revision, timeout=timeout)
            self.commit = str(info.sha)
            self.listing = [file.rfilename for file in info.siblings or ()]
            small = filter(_is_small, self.listing)
            self._download(small, timeout if cached else self._timeout, quiet=True)
        except Exception as error:  # the HTTP library's own errors, whichever library it is
            self.unreachable = self._explain(error)
            if not cached or isinstance(error, errors.RevisionNotFoundError):
                raise StartupError(f"Cannot get {self.name}: {self.unreachable}") from None
            log.warning("Using the cached copy of %s: %s", self.name, self.unreachable)
            self.commit, self.listing = cached, self.listing if self.commit == cached else []
        else:
            with suppress(OSError):  # a read-only cache that has the files serves as it is
                self._record()

    def fetch(self, paths: Sequence[Path]) -> None:
        """Download those of these files of `folder` that are missing."""
        missing = [str(path.relative_to(self.folder)) for path in paths if not path.exists()]
        if not missing:
            return
        if self.unreachable:
            raise self.not_cached(missing[0])
        log.info("Downloading the weights of %s", self.name)
        try:
            self._download(missing, self._timeout, quiet=False)
        except Exception as error:
            raise StartupError(f"Cannot get {self.name}: {self._explain(error)}") from None

    def preview(self, path: Path, length: int, copy: Path) -> Path:
        """Write a sparse `copy` of a file of `folder`, which has only its first `length` bytes."""
        file = str(path.relative_to(self.folder))
        if self.unreachable:
            raise self.not_cached(file)
        url = hf_hub_url(self.name, file, revision=self.commit)
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        options: dict[str, Any] = {"timeout": self._timeout, "follow_redirects": True}
        try:
            with (
                get_session().stream("GET", url, headers=headers, **options) as response,
                copy.open("wb") as out,
            ):
                hf_raise_for_status(response)
                for chunk in response.iter_bytes():
                    out.write(chunk)
                    if out.tell() >= length:
                        out.truncate(int(response.headers["Content-Length"]))
                        break
        except Exception as error:
            raise StartupError(f"Cannot get {self.name}: {self._explain(error)}") from None
        return copy

    def require(self, pattern: str) -> None:
        """Refuse to go on without a small file that the repository has and the cache lacks."""
        if not self.unreachable or any(self.folder.glob(pattern)):
            return
        if any(Path(file).match(pattern) for file in self.listing):
            raise self.not_cached(pattern)
        if self.listing or (self._storage / ".no_exist" / self.commit / pattern).exists():
            return
        try:  # recent versions of huggingface_hub cache a commit's listing, and check against it
            snapshot_download(
                self.name,
                revision=self.commit,
                cache_dir=self._cache,
                allow_patterns=[pattern],
                local_files_only=True,
            )
        except errors.LocalEntryNotFoundError:
            raise self.not_cached(pattern) from None
        # Nearly every model has this file, and without it a chat model may never end its turn.
        if pattern == _STOP_TOKENS and not any(self._storage.glob(f"trees/{self.commit}*")):
            raise StartupError(
                f"{self.not_cached(pattern)} If the model has no such file, name its folder "
                f"instead: {self.folder}"
            )

    def not_cached(self, file: str) -> StartupError:
        return StartupError(f"{file} of {self.name} is not in the cache, and {self.unreachable}")

    def _cached_commit(self) -> str | None:
        commit = self._revision or "main"
        if not REGEX_COMMIT_HASH.match(commit):
            try:
                commit = (self._storage / "refs" / commit).read_text().strip()
            except OSError:
                return None
        return commit if commit and (self._storage / "snapshots" / commit).is_dir() else None

    def _record(self) -> None:
        """Note in the cache, as huggingface_hub does, what a start with no network needs to know.

        The reference moves last, so that it never names a commit whose small files are missing.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        if _STOP_TOKENS not in self.listing:
            absent = self._storage / ".no_exist" / self.commit
            absent.mkdir(parents=True, exist_ok=True)
            (absent / _STOP_TOKENS).touch()
        if self._cached_commit() != self.commit:
            reference = self._storage / "refs" / (self._revision or "main")
            reference.parent.mkdir(parents=True, exist_ok=True)
            pending = self._storage / f"reference.{os.getpid()}"
            pending.write_text(self.commit)
            pending.replace(reference)

    def _download(self, files: Iterable[str], timeout: float, quiet: bool) -> None:
        """Raise if nothing arrives for `timeout` seconds, in this process or in any other."""
        queue = deque(file for file in files if not (self.folder / file).exists())
        results: SimpleQueue[Exception | None] = SimpleQueue()
        download = partial(
            hf_hub_download,
            self.name,
            revision=self.commit,
            cache_dir=self._cache,
            tqdm_class=_HiddenProgress if quiet else None,
        )

        def work() -> None:
            try:
                while queue:
                    with suppress(IndexError):  # another thread took the last one
                        download(queue.popleft())
                results.put(None)
            except Exception as error:
                results.put(error)

        # A daemon thread that waits for a lock forever does not keep the process from exiting.
        running = min(len(queue), _DOWNLOADS_AT_ONCE)
        for _ in range(running):
            Thread(target=work, name="core-download", daemon=True).start()
        seen, deadline = self._progress(), time.monotonic() + timeout
        try:
            while running:
                with suppress(Empty):
                    if error := results.get(timeout=_POLL_SECONDS):
                        raise error
                    running -= 1
                if (progress := self._progress()) != seen:
                    seen, deadline = progress, time.monotonic() + timeout
                elif running and time.monotonic() > deadline:
                    raise _StallError(f"{timeout:g} s")
        finally:
            queue.clear()

    def _progress(self) -> set[tuple[str, int, int]]:
        """The state of the repository's blobs, among which downloads grow."""
        state = set()
        for blob in self._storage.glob("blobs/*"):
            with suppress(OSError):  # it has just been renamed
                status = blob.stat()
                state.add((blob.name, status.st_size, status.st_mtime_ns))
        return state

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = getattr(getattr(error, "response", None), "status_code", None)
        revision = self._revision
        if isinstance(error, _StallError):
            return (
                f"the download has made no progress for {error}. Check the network, and that no "
                f"stuck process holds a lock in {self._cache / '.locks' / self._storage.name}; or "
                "raise --download-timeout."
            )
        if isinstance(error, errors.GatedRepoError):
            return (
                f"it is gated. Accept its terms at https://huggingface.co/{self.name}, then run "
                "`hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RemoteEntryNotFoundError):
            return "it lacks one of the model's files. Its upload may be unfinished."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"it has no revision {revision!r}. Check --revision."
        if status == 404 and revision:
            return f"the hub answers 404 for it at {revision!r}. Check the name and --revision."
        if status in (401, 403, 404):
            return (
                f"there is no such folder, and the hub answers {status} for that name. Check the "
                "spelling; if the model is private or gated, run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.OfflineModeIsEnabled):
            return "HF_HUB_OFFLINE is set, so only what is already in the cache can be used."
        if isinstance(error, OSError) and error.filename:
            return f"{error.strerror}: {error.filename}. Choose another place with --download-dir."
        return f"the hub cannot be reached ({summarize(error)}). Check the network."


def _is_small(file: str) -> bool:
    if file.startswith("tokenization_") and file.endswith(".py"):
        return True  # it is read for a tiktoken model's pattern, and never run
    if _MODULE_CONFIG.fullmatch(file):
        return True
    return file.rpartition("/")[0] in _SMALL_FOLDERS and file.endswith(_SMALL_SUFFIXES)
