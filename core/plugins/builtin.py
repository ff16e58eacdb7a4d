"""The platform and commands that core itself provides, through the same hooks as any plugin."""

from collections.abc import Iterable

from core.plugins import Command, PlatformEntry, hookimpl

CORE_API = 1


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
        "new-plugin",
        "core.cli.scaffold.command:run",
        help="Write a small working model, weight format or platform plugin, with its tests",
        settings="core.cli.scaffold.settings:NewPluginSettings",
    )
    yield Command(
        "kernels",
        "core.cli.kernels:run",
        help="Show the kernel that a model gets for each op, and why the others lost",
        settings="core.settings.kernels:KernelsSettings",
    )
    yield Command(
        "bench kernels",
        "core.cli.bench_kernels:run",
        help="Time a model's kernels beside torch's and the roofline, and tune their tiles",
        settings="core.settings.kernels:BenchKernelsSettings",
    )
    yield Command(
        "plan",
        "core.cli.plan:run",
        help="Show whether a model fits its devices, with no GPU and no weights",
        settings="core.settings.plan:PlanSettings",
        also_takes="serve",
    )
    yield Command(
        "doctor",
        "core.cli.doctor:run",
        help="Check the devices, drivers and libraries, and say how to fix each fault",
        settings="core.settings:ReportSettings",
    )
    yield Command(
        "selftest",
        "core.cli.selftest.command:run",
        help="Check and time every kernel and weight format on this machine, with no download",
        settings="core.cli.selftest.settings:SelftestSettings",
    )
    yield Command(
        "eval perplexity",
        "core.cli.perplexity:run",
        help="Measure how well a model predicts a text, to see what a format costs",
        settings="core.settings.evaluation:PerplexitySettings",
    )
