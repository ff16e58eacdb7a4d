"""Which compiled kernels serving would launch, found by running its warm-up with no device."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from core.engine.meta_model import MetaModel
from core.kernels.selection import KernelChoice
from core.ops import CollectiveSpec, Site
from core.platforms import Launch, Tracer
from core.worker import dummy_runs


@dataclass
class Variant:
    """One compiled form of a kernel, and the step sizes that launch it."""

    site: Site
    launch: Launch
    """Its first launch, which is at the fewest tokens."""
    tokens: set[int] = field(default_factory=set)
    decodes: bool = False


@dataclass(frozen=True)
class LaunchReport:
    """All that serving a model would launch."""

    variants: list[Variant]
    layers: dict[tuple[int, int], list[str]]
    """The blocks' names, by how many kernels and torch operations they launch in one decode."""


class _Counter(Tracer):
    """Counts the torch operations that do work on the device."""

    count = 0

    def operation(self, function: Any, args: Any, kwargs: Any) -> Any:
        self.count += "empty" not in function.name() and "view" not in function.name()
        return function(*args, **kwargs)


def trace_launches(meta_model: MetaModel, choices: list[KernelChoice]) -> LaunchReport:
    """Run the dummy steps of a model that is on a stand-in platform, and note what they launch."""
    max_len = meta_model.planned.context.max_model_len
    owners: dict[Hashable, Site] = {}
    variants: dict[Hashable, Variant] = {}
    counter = _Counter()
    with meta_model.platform.launches() as launches:

        def attributed(site: Site, run: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                before, result = len(launches), run(*args, **kwargs)
                counter.count += isinstance(site.spec, CollectiveSpec)
                owners.update((launch.variant, site) for launch in launches[before:])
                return result

            return call

        for choice in choices:
            choice.bind(None)
            choice.site.run = attributed(choice.site, choice.site.run)
        model = meta_model.planned.load(max_len)
        model_runner = meta_model.model_runner(meta_model.uniform_cache(max_len))
        limits = (meta_model.max_seqs, meta_model.max_tokens, max_len, meta_model.lookahead)
        steps = dummy_runs.every_size(*limits)
        runs: list[tuple[Callable[[], object], list[int]]] = [
            (partial(model_runner.run, step), step.scheduled.token_counts) for step in steps
        ]
        runs.append((model_runner.warm_up_processors, [1]))
        for run, counts in runs:
            launches.clear()
            run()
            for launch in launches:
                variant = variants.setdefault(
                    launch.variant, Variant(owners[launch.variant], launch)
                )
                variant.tokens.add(sum(counts))
                variant.decodes |= max(counts) == 1
        layers = _count_by_layer(
            model, launches, counter, lambda: model_runner.run(dummy_runs.prompts([1], 1, 0))
        )
    return LaunchReport(list(variants.values()), layers)


def _count_by_layer(
    model: nn.Module, launches: list[Launch], counter: _Counter, step: Callable[[], None]
) -> dict[tuple[int, int], list[str]]:
    layers = defaultdict(list)
    counter.paused = True

    def begin(*_: object) -> None:
        launches.clear()
        counter.count, counter.paused = 0, False

    def end(layer: nn.Module, *_: object) -> None:
        layers[len(launches), counter.count].append(names[layer])
        counter.paused = True

    stacks = ((n, m) for n, m in model.named_modules() if isinstance(m, nn.ModuleList))
    name, stack = next(stacks, ("", nn.ModuleList()))
    names = {layer: f"{name}.{index}" for index, layer in enumerate(stack)}
    for layer in names:
        layer.register_forward_pre_hook(begin)
        layer.register_forward_hook(end)
    with counter.watching():
        step()
    return layers
