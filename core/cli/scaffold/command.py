"""Fills in the templates, and writes them to an empty folder."""

import os
import shlex
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from string import Template

from core.cli.scaffold.names import Names
from core.cli.scaffold.settings import NewPluginSettings
from core.errors import StartupError, printable
from core.plugins import Registry

TEMPLATES = Path(__file__).with_name("templates")


def run(settings: NewPluginSettings, registry: Registry) -> int:
    folder = Path(os.path.abspath(settings.dir))  # noqa: PTH100, since a link keeps its own name
    names = Names.of(folder.name if settings.name is None else settings.name)
    try:
        _check_empty(folder)
        names.check_free(settings.kind, registry)
        _write(folder, render(settings.kind, names))
    except OSError as error:
        raise StartupError(
            f"Cannot write {error.filename or folder}: {error.strerror}. Choose another folder."
        ) from None
    print(
        f"Wrote the {settings.kind} plugin {names.name}. Its README.md says what to change. "
        "To install and test it:\n\n"
        f"  cd {printable(shlex.quote(str(folder)))}\n"
        "  python -m pip install -e '.[test]'\n"
        "  python -m pytest"
    )
    return 0


def render(kind: str, names: Names) -> dict[Path, str]:
    """Each file's text, by its path in the package."""
    files = {}
    for root in (TEMPLATES / "common", TEMPLATES / kind):
        for template in sorted(root.rglob("*.tmpl")):
            parts = template.relative_to(root).with_suffix("").parts
            path = Path(*(names.package if part == "package" else part for part in parts))
            files[path] = Template(template.read_text("utf-8")).substitute(asdict(names), kind=kind)
    return files


def _check_empty(folder: Path) -> None:
    if folder.is_dir():
        if found := next(folder.iterdir(), None):
            raise StartupError(f"{folder} is not empty: it has {found.name}. Name a new folder.")
    elif os.path.lexists(folder):
        raise StartupError(f"{folder} exists, and is not a folder. Name a new one.")


def _write(folder: Path, files: dict[Path, str]) -> None:
    """Write all the files, or none if one fails."""

    def remove(path: Path) -> None:
        with suppress(OSError):
            path.rmdir() if path.is_dir() else path.unlink()

    with ExitStack() as undo:
        for relative, text in files.items():
            path = folder / relative
            for parent in reversed(path.parents):
                if not parent.exists():
                    parent.mkdir()
                    undo.callback(remove, parent)
            with path.open("x", encoding="utf-8") as file:
                undo.callback(remove, path)
                file.write(text)
        undo.pop_all()
