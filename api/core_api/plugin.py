from collections.abc import Iterable

from core.plugins import Command, hookimpl


@hookimpl
def core_commands() -> Iterable[Command]:
    yield Command(
        "serve",
        "core_api.serve:run",
        help="Serve a model over an OpenAI-compatible API",
        settings="core_api.settings:ServeSettings",
        spans_ranks=True,
    )
