"""Models that are one file, or one split file, of a kind that a plugin reads.

The plugin writes the config and the tokenizer out in transformers' format, into a temporary folder,
so that the rest of the front end reads them as it does any model's.
"""

import atexit
import logging
import re
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from core.errors import StartupError, printable
from core.ipc.leftovers import temporary_folder
from core.loading.repository import Repository
from core.plugins import ContainerEntry, Registry
from core.settings import EngineSettings
from core.settings.text import expand

log = logging.getLogger(__name__)

_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.\w+$)")
_MOST_LISTED = 40


class ContainerRepository(Repository):
    """A model in a container. Its config is read from its files, so they are downloaded at once.

    If the weights are not `needed`, copies that have only the files' headers stand in for them.
    """

    def __init__(
        self,
        name: str,
        place: Repository,
        file: str,
        entry: ContainerEntry,
        registry: Registry,
        needed: bool,
    ) -> None:
        self.name, self.snapshot, self.container = name, place.snapshot, entry.name
        self._paths = [place.folder / part for part in _parts(file)]
        self._entry, self._registry = entry, registry
        folder = temporary_folder("core-model-")
        atexit.register(folder.cleanup)  # this also keeps it for as long as the process lives
        self.folder = Path(folder.name)
        if (hub := self.snapshot) and not all(path.exists() for path in self._paths):
            whole = self._paths
            if length := entry.header_bytes:  # so that an unsupported model costs no download
                self._paths = [
                    p if p.exists() else hub.preview(p, length, self.folder / p.name) for p in whole
                ]
                self._write(entry.write_config)
            if needed or not length:
                hub.fetch(whole)
                for copy in set(self._paths) - set(whole):
                    copy.unlink()
                self._paths = whole
        for path in self._paths:
            if not path.is_file():
                raise StartupError(f"{path}, a part of {name}, is missing. Download or copy it.")
        self._write(entry.write_config)

    def tokenizer_folder(self) -> Path:
        self._write(self._entry.write_tokenizer)
        return self.folder

    def shards(self) -> list[Path]:
        return self._paths

    def _require(self, pattern: str) -> None:
        """The container has all of the model's files."""

    def _write(self, function: str) -> None:
        try:
            self._registry.load(function)(self._paths, self.folder)
        except OSError as error:
            raise StartupError(
                f"Cannot unpack {self.name} into {self.folder}: {error.strerror}. Set TMPDIR to a "
                "folder that has room."
            ) from None


def open_model(name: str, settings: EngineSettings, registry: Registry) -> Repository:
    """Open what --model names: a folder, a hub repository, or a container in either."""
    location, wanted = _split_name(name, registry)
    place = Repository(
        location, settings.revision, settings.download_dir, settings.download_timeout
    )
    if not wanted and "config.json" in place.files() and place.shards():
        return place
    if wanted and (place.folder / wanted).is_file():
        files = {wanted}
    else:
        files = place.files() | place.files("*/*") | place.files("*/*/*")
    models = {
        _parts(file)[0]: entry
        for entry in registry.containers.values()
        for file in files
        if file.lower().endswith(entry.suffix)
        and (file == wanted or not any(fnmatch(Path(file).name, each) for each in entry.ignores))
    }
    if not models:
        _refuse_unreadable(name, files, registry)
        if not wanted:
            return place
        if expand(name).is_file():
            raise StartupError(f"{name} is a file. Name the folder that holds config.json.")
    file = _choose(place, wanted, sorted(models))
    needed = settings.load_format != "dummy"
    return ContainerRepository(name, place, file, models[file], registry, needed)


def _split_name(name: str, registry: Registry) -> tuple[str, str]:
    """The folder or repository, and the file or variant in it, if the name has one."""
    path = expand(name)
    if path.is_dir():
        return name, ""
    if path.is_file():
        return str(path.absolute().parent), path.name
    if ":" in name:
        location, _, variant = name.rpartition(":")
        return location, variant
    if not name.lower().endswith(tuple(each.suffix for each in registry.containers.values())):
        return name, ""
    if name.startswith(("/", ".", "~")) or "/" not in name or path.parent.is_dir():
        raise StartupError(f"There is no file {name!r}. Check the path.")
    owner, repository, *file = name.split("/")  # a repository's own name may have the suffix
    return f"{owner}/{repository}", "/".join(file)


def _parts(file: str) -> list[str]:
    """All the files of a split model, given any one of them."""
    if not (match := _SPLIT.search(file)) or not int(match[1]):
        return [file]
    numbers = range(1, int(match[1]) + 1)
    return [_SPLIT.sub(f"-{number:05}-of-{match[1]}", file) for number in numbers]


def _choose(place: Repository, wanted: str, files: list[str]) -> str:
    """The file that `wanted` names, or that has it as a word, such as Q4_K_M, of its name."""
    if wanted and _parts(wanted)[0] in files:
        return _parts(wanted)[0]
    word = re.compile(rf"(^|[-._/]){re.escape(wanted)}([-./]|$)", re.IGNORECASE)
    matches = [file for file in files if not wanted or word.search(file)]
    # Of NAME-Q4_K_M and NAME-UD-Q4_K_M, the first is the plain one.
    words = {file: set(re.split(r"[-./]", _SPLIT.sub("", file))) for file in matches}
    plain = [file for file in matches if all(words[file] <= other for other in words.values())]
    if len(matches) == 1 or (wanted and len(plain) == 1):
        log.info("The model's file is %s", printable(plain[0]))
        return plain[0]
    listed = printable(", ".join((matches or files)[:_MOST_LISTED]))
    if matches:
        raise StartupError(
            f"{place.name} has several model files: {listed}. Choose one as {place.name}:FILE, or "
            "by the last word of its name."
        )
    if place.snapshot and place.snapshot.unreachable:
        raise place.snapshot.not_cached(f"The file for {wanted!r}")
    others = f"It has {listed}." if files else "It has none of any kind."
    raise StartupError(f"{place.name} has no model file for {wanted!r}. {others}")


def _refuse_unreadable(name: str, files: Iterable[str], registry: Registry) -> None:
    """Name the wheel that reads these files, if an install hint knows of one."""
    for suffix in sorted({Path(file).suffix.lower() for file in files} - {""}):
        known = any(suffix == each.suffix for each in registry.containers.values())
        if not known and (wheel := registry.wheel_for("container", suffix)):
            raise StartupError(
                f"{name} is in {suffix} files, which this installation cannot read. Install the "
                f"{wheel} wheel.{registry.faults()}"
            )
