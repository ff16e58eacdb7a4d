"""What core itself declares, through the same hooks as any plugin."""

from collections.abc import Iterable

from core.plugins import Command, PlatformEntry, hookimpl


@hookimpl
def core_platforms() -> Iterable[PlatformEntry]:
    yield PlatformEntry(
        "reference",
        "core.platforms.reference:ReferencePlatform",
        probe=lambda: "plain PyTorch on the CPU",
    )


@hookimpl
def core_commands() -> Iterable[Command]:
    yield Command(
        "plugins",
        "core.cli.plugins:run",
        help="List the installed plugins, what each provides, and its state",
    )
    yield Command(
        "kernels",
        "core.cli.kernels:run",
        help="Show the kernel that a model gets for each op, and why the others lost",
        settings="core.settings:EngineSettings",
    )
    yield Command(
        "eval perplexity",
        "core.cli.perplexity:run",
        help="Measure how well a model predicts a text, to see what a format costs",
        settings="core.settings.evaluation:PerplexitySettings",
    )
