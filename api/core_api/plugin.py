"""The plugin's entry module, which declares its commands and other engines' flags."""

from collections.abc import Iterable

from core.plugins import Command, ForeignFlag, hookimpl
from core_api.clients import COMMANDS
from core_api.migration import foreign_flags

CORE_API = 2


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


@hookimpl
def core_foreign_flags() -> Iterable[ForeignFlag]:
    return foreign_flags()
