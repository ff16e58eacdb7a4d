"""`core kernels`."""

from dataclasses import replace

from core import log
from core.cli.builds import report_builds
from core.engine.meta_model import MetaModel, open_platform
from core.engine.report import KernelReport
from core.errors import StartupError
from core.kernels.selection import choose_kernels
from core.loading.source import describe_without_download
from core.parallel import Group
from core.parallel.layout import ParallelLayout
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.settings.kernels import KernelsSettings


def run(settings: KernelsSettings, registry: Registry) -> int:
    log.configure(settings.log_level)
    if settings.compile and not settings.target:
        raise StartupError("--compile needs a GPU to compile for, such as --target gfx942.")
    if settings.target and settings.emulate:
        raise StartupError("--target and --emulate each name a GPU. Keep one.")
    entry = choose_platform(registry, settings.platform, settings.target or settings.emulate)
    source = describe_without_download(settings, registry)
    if settings.target:
        platform = registry.load(entry.load).stand_in(settings, settings.target)
    else:
        platform = open_platform(settings, registry)
    # Every stage's kernels are among those of the whole depth.
    groups = replace(ParallelLayout.of(settings).groups(), stages=Group())
    meta_model = MetaModel.build(source, platform, registry, groups)
    choices = choose_kernels(meta_model.sites, registry, platform)

    untried = ", chosen without trials" if platform.absent else ""
    print(f"{source.name} on {platform.name} ({platform.target}){untried}\n")
    column = 2 + max(len(choice.site.op.name) for choice in choices)
    for report in sorted(map(KernelReport.of, choices), key=lambda report: report.op):
        print(f"{report.op:<{column}}{report.provider:<10} {report.spec}")
        rejections = (f"not {provider}: {reason}" for provider, reason in report.rejected.items())
        for line in (*report.by_size, *rejections):
            print(f"{'':<{column + 2}}{line}")
    return report_builds(meta_model, choices) if settings.compile else 0
