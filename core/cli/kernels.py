"""`core kernels`."""

from msgspec.structs import replace

from core import log
from core.engine.start import Blueprint
from core.loading.source import describe_model, open_repository
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.settings import EngineSettings


def run(settings: EngineSettings, registry: Registry) -> int:
    log.configure(settings.log_level)
    choose_platform(registry, settings.platform)
    repository = open_repository(settings)
    source = describe_model(repository, settings, registry)
    # Weights that are at hand say how they are stored. None are downloaded just for that.
    shards = repository.shards()
    if settings.load_format != "dummy" and shards and all(path.exists() for path in shards):
        source = replace(source, shards=[str(path) for path in shards])

    blueprint = Blueprint.draw(settings, source, registry)
    print(f"{source.name} on {blueprint.platform.name} ({blueprint.platform.target})\n")
    for choice in sorted(blueprint.choices, key=lambda choice: choice.site.op.name):
        print(f"{choice.site.op.name:<12}{choice.provider:<11}{choice.site.spec}")
        for provider, reason in choice.losers.items():
            print(f"{'':<14}not {provider}: {reason}")
        if choice.kernel:
            print(f"{'':<14}not reference: it serves only when no kernel does")
    return 0
