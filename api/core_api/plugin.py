from collections.abc import Iterable

from core.plugins import Command, hookimpl
from core_api.clients import COMMANDS

CORE_API = 1


@hookimpl
def core_commands() -> Iterable[Command]:
    yield Command(
        "serve",
        "core_api.serve:run",
        help="Serve a model over an OpenAI-compatible API",
        settings="core_api.settings:ServeSettings",
        spans_ranks=True,
    )
    yield from COMMANDS
