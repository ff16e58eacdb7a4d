"""The plugin's entry module, which declares its commands."""

from collections.abc import Iterable

from core.plugins import Command, hookimpl
from core_api.clients import COMMANDS

CORE_API = 1


@hookimpl
def core_commands() -> Iterable[Command]:
    yield Command(
        "serve",
        "core_api.serve:run",
        help="Serve a model over OpenAI's and Anthropic's APIs",
        settings="core_api.settings:ServeSettings",
        spans_ranks=True,
    )
    yield Command(
        "run-batch",
        "core_api.batch.command:run",
        help="Answer a file of requests in OpenAI's batch format",
        settings="core_api.settings:BatchSettings",
        spans_ranks=True,
    )
    yield from COMMANDS
