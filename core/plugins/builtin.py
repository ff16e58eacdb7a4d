"""The platform, logits processors, connectors, drafters and commands that core provides."""

from collections.abc import Iterable

from core.plugins import (
    Command,
    ConnectorEntry,
    DrafterEntry,
    LogitsProcessorEntry,
    PlatformEntry,
    hookimpl,
)

CORE_API = 2


@hookimpl
def core_platforms() -> Iterable[PlatformEntry]:
    yield PlatformEntry(
        "reference",
        "core.platforms.reference:ReferencePlatform",
        probe=lambda: "plain PyTorch on the CPU",
    )


@hookimpl
def core_logits_processors() -> Iterable[LogitsProcessorEntry]:
    yield LogitsProcessorEntry("grammar", "core.ops:mask_logits", arguments=None, order=30)
    for name, op, order in (
        ("bias", "bias_logits", -20),
        ("dry", "penalize_repeats", -10),
        ("allowed_tokens", "mask_logits", 10),
        ("bad_words", "ban_sequences", 20),
        ("thinking_budget", "limit_thinking", 40),
        ("xtc", "exclude_top_choices", 50),
    ):
        yield LogitsProcessorEntry(
            name,
            f"core.ops:{op}",
            arguments=f"core.frontend.logits_arguments:{name}",
            order=order,
            applies_filters=name == "xtc",
        )


@hookimpl
def core_connectors() -> Iterable[ConnectorEntry]:
    yield ConnectorEntry(
        "offload",
        "core.connectors.offload.worker:OffloadConnector",
        enabled=lambda settings: bool(settings.kv_offloading_size or settings.kv_offloading_dir),
    )
    yield ConnectorEntry(
        "nixl",
        "core.connectors.nixl.connector:NixlConnector",
        enabled=lambda settings: bool(settings.kv_transfer_config),
    )


@hookimpl
def core_drafters() -> Iterable[DrafterEntry]:
    package = "core.worker.speculation"
    yield DrafterEntry("ngram", f"{package}.ngram:NgramDrafter")
    yield DrafterEntry("mtp", f"{package}.mtp:MTPDrafter")
    yield DrafterEntry(
        "draft_model", f"{package}.draft_model:DraftModelDrafter", has_checkpoint=True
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
