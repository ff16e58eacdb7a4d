"""A model's files, in a folder or on the Hugging Face hub."""

import json
import logging
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from core.errors import StartupError, summarize
from core.settings.text import expand

log = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_TIMEOUT = 5


class _HiddenProgress(tqdm):
    """A progress bar that shows nothing, for the small files that every start checks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


class Repository:
    """A model's files. The small ones are in `folder` at once, and weights come on request."""

    def __init__(
        self, name: str, revision: str | None, download_dir: Path | None, commit: str | None = None
    ) -> None:
        """A `commit` pins the files to those that another process resolved `revision` to."""
        self.name = name
        self._revision = revision
        self._download_dir = download_dir
        self._remote_files: list[str] = []
        self._unreachable: str | None = None
        path = expand(name)
        self._local = path.is_dir()
        if self._local:
            self.folder = path.absolute()
        elif path.is_file():
            raise StartupError(f"{name} is a file. Name the folder that holds config.json.")
        elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise StartupError(f"There is no folder {name!r}. Check the path.")
        else:
            self._ask_hub()
            self.folder = self._fetch(_SMALL_FILES, commit or revision)
            if self._unreachable:
                log.warning("Using the cached copy of %s: %s", name, self._unreachable)

    def read_json(self, file: str) -> dict[str, Any] | None:
        path = self.folder / file
        if not path.exists():
            return None
        try:
            document = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {path}: {summarize(error)}") from None
        if not isinstance(document, dict):
            raise StartupError(f"{path} should hold a JSON object.")
        return document

    def shards(self) -> list[Path]:
        """Where the weights are, or will be once they are downloaded."""
        if index := self.read_json(INDEX):
            if not isinstance(index.get("weight_map"), dict):
                raise StartupError(f"{self.folder / INDEX} has no weight_map. Fetch it again.")
            names = {str(name) for name in index["weight_map"].values()}
        else:
            files = {*self._remote_files, *(path.name for path in self.folder.iterdir())}
            names = {f for f in files if "/" not in f and fnmatch(f, "*.safetensors")}
            names = names & {"model.safetensors"} or names
        return [self.folder / name for name in sorted(names)]

    @property
    def commit(self) -> str | None:
        """The hub commit that the files came from, or None for a local folder."""
        return None if self._local else self.folder.name

    def weights(self) -> list[Path]:
        """As `shards`, but raises StartupError if there are none."""
        shards = self.shards()
        if not shards:
            if self._unreachable:
                raise StartupError(
                    f"The weights of {self.name} are not in the cache, and {self._unreachable}"
                )
            raise StartupError(
                f"{self.name} has no .safetensors files, the only weights that Core reads. Convert "
                "others with transformers' save_pretrained, or try --load-format dummy."
            )
        return shards

    def download_weights(self) -> list[Path]:
        shards = self.weights()
        missing = [str(path.relative_to(self.folder)) for path in shards if not path.exists()]
        if missing and not self._local:
            log.info("Downloading the weights of %s", self.name)
            self._fetch(missing, revision=self.commit)  # the commit that the config came from
        return shards

    def _ask_hub(self) -> None:
        """One request with a short deadline, so that a start with no network is a quick one."""
        try:
            info = HfApi().model_info(self.name, revision=self._revision, timeout=_TIMEOUT)
            self._remote_files = [file.rfilename for file in info.siblings or ()]
        except (errors.RevisionNotFoundError, errors.HFValidationError) as error:
            raise StartupError(f"Cannot get {self.name}: {self._explain(error)}") from None
        except Exception as error:  # the HTTP library's own errors, whichever library it is
            self._unreachable = self._explain(error)

    def _fetch(self, patterns: list[str], revision: str | None) -> Path:
        try:
            return Path(
                snapshot_download(
                    self.name,
                    revision=revision,
                    cache_dir=self._download_dir,
                    allow_patterns=patterns,
                    ignore_patterns=["*/*"] if patterns is _SMALL_FILES else None,
                    local_files_only=bool(self._unreachable),
                    tqdm_class=_HiddenProgress if patterns is _SMALL_FILES else None,
                )
            )
        except Exception as error:
            # Another tool may have cached fewer of the small files than we ask for.
            partial = getattr(error, "snapshot_path", None)
            if partial and patterns is _SMALL_FILES:
                return Path(partial)
            reason = self._unreachable or self._explain(error)
            raise StartupError(f"Cannot get {self.name}: {reason}") from None

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return (
                f"it is gated. Accept its terms at https://huggingface.co/{self.name}, then run "
                "`hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"it has no revision {self._revision!r}. Check --revision."
        if isinstance(error, errors.HFValidationError):
            return "it is neither a folder nor a hub name of the form owner/model."
        if status == 404 and self._revision:
            return (
                f"the hub answers 404 for it at {self._revision!r}. Check the name and --revision."
            )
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
