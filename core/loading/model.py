"""Builds a model on the meta device, checks it against its checkpoint, and loads its weights."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import Self

import torch
from msgspec import structs
from rich.console import Console
from rich.progress import DownloadColumn, Progress
from torch import nn

from core.errors import CoreError, StartupError, UnsupportedModelError, summarize
from core.ipc import heartbeat
from core.layers import CachingLayer, Context, Experts, Layer, Model, ModelConfig, Stack
from core.layers.shared_experts import join_shared_experts
from core.loading.context import drafter_context, open_context
from core.loading.drafter import drafter_settings, unsuitable
from core.loading.pooling_head import add_pooler
from core.loading.read_ahead import ReadAhead
from core.loading.refusal import Obstacles, cause
from core.loading.shards import ShardedCheckpoint
from core.loading.source import FALLBACK, ModelSource
from core.loading.tower import add_vision_tower
from core.log import size as log_size
from core.parallel.layout import Groups, ParallelLayout
from core.platforms import Platform
from core.platforms.reference import ReferencePlatform
from core.platforms.resources import release_freed_memory, usable_cores
from core.plugins import Registry
from core.settings import EngineSettings
from core.weights import Checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedModel:
    """A model on the meta device, whose layers have been checked against the checkpoint."""

    model: Model
    context: Context
    mtp: nn.Module | None
    image_refusal: str = ""
    """Why it takes no images, although its source has a vision tower."""
    draft: "PlannedModel | None" = None
    """The model of a drafter's own checkpoint. Only the last pipeline stage loads it."""

    @classmethod
    def build(
        cls,
        source: ModelSource,
        platform: Platform,
        registry: Registry,
        groups: Groups,
        make_context: Callable[[Model], Context] | None = None,
        target: "PlannedModel | None" = None,
    ) -> Self:
        """Every tensor's name and shape is checked here, before any is read. A refusal names all
        that is wrong at once. A weight update passes `make_context`, to read its own files. A
        drafter is built with its `target`."""
        obstacles, settings = Obstacles(source.name), platform.settings
        kind, model, mtp = _model_class(source, settings, registry, target), None, None
        with obstacles.checking(), _building(source):
            model = kind(ModelConfig(source.config))
            if source.pooling:
                add_pooler(model, source.pooling, source.config["hidden_size"], groups.stages.last)
        if model is not None:
            with obstacles.checking(), _building(source, final=False):
                mtp = _add_mtp(model, source, settings)
            obstacles.check(_keep_own_stage, model, mtp, source, groups)
        # A bare Model has no layers, and lets the files and their format be checked all the same.
        model = Model(ModelConfig({})) if model is None else model
        if make_context:
            context: Context | None = make_context(model)
        else:
            context = obstacles.check(open_context, source, model, platform, registry, groups)
        if not context:  # the layers can still be checked against the config
            plain = structs.replace(source, shards=None, reader=None, quantizer=None)
            context = open_context(plain, model, platform, registry, groups)

        if target:
            context = drafter_context(context, target.context)

        planned, checkpoint = cls(model, context, mtp), context.checkpoint
        planned = replace(planned, image_refusal=add_vision_tower(model, source, context, registry))
        all_planned = planned._plan_layers(source, registry, obstacles)
        dense = not any(isinstance(module, Experts) for module in model.modules())
        if groups.attention.size > 1 and dense and all_planned and type(model) is not Model:
            no_experts = f"{source.name} has no experts for --enable-dp-attention to share."
            obstacles.add(StartupError(f"{no_experts} Use -dp without it."))
        if source.pooling and settings.enable_lora:
            merge = "Merge the adapter into the model, and drop --enable-lora."
            obstacles.add(StartupError(f"A pooling model takes no LoRA adapters. {merge}"))
        for name, parameter in model.named_parameters():
            obstacles.check(checkpoint.expect, name, tuple(parameter.shape))
        obstacles.refuse()
        if groups.stages.size == 1 and not (settings.enable_expert_parallel or make_context):
            _warn_of_unused_tensors(model, checkpoint)  # otherwise other ranks use them
        if source.drafter and settings.speculative_config and not make_context:
            return replace(planned, draft=planned._plan_drafter(source.drafter, registry))
        return planned

    @property
    def held(self) -> "list[PlannedModel]":
        """The models that this rank loads: itself, and perhaps a drafter."""
        return [self, self.draft] if self.draft and self.context.groups.stages.last else [self]

    def caching_layers(self) -> dict[str, CachingLayer]:
        models = zip(("", "drafter"), self.held, strict=False)
        modules = (item for name, each in models for item in each.model.named_modules(prefix=name))
        return {name: module for name, module in modules if isinstance(module, CachingLayer)}

    def nbytes(self) -> int:
        plain = sum(p.numel() for p in self.model.parameters())
        layers = sum(layer.nbytes(self.context) for _, layer in self._layers())
        layers += sum(each.nbytes for each in self.context.lora)
        drafter = sum(each.nbytes() for each in self.held[1:])
        return layers + plain * getattr(torch, self.context.dtype).itemsize + drafter

    def load(self, max_model_len: int, on_layer: Callable[[Layer], None] | None = None) -> Model:
        """Read the weights. A weight update passes `on_layer`, and is given each loaded layer."""
        context = replace(self.context, max_model_len=max_model_len)
        sizes = {layer: layer.nbytes(context) for _, layer in self._layers()}
        columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
        quiet = not log.isEnabledFor(logging.INFO) or context.platform.absent or bool(on_layer)
        ahead, began = ReadAhead(context.checkpoint, context.parts), time.monotonic()
        progress = Progress(*columns, console=Console(stderr=True), disable=quiet)
        with progress, closing(ahead), _share_of_cores(context.platform):
            bar = progress.add_task("Loading weights", total=sum(sizes.values()))
            for layer, size in sizes.items():
                ahead.advance(size)
                layer.load(context)
                if on_layer:
                    on_layer(layer)
                heartbeat.tick()
                if size:
                    release_freed_memory()
                progress.advance(bar, size)
        self._load_plain_parameters()
        seconds, read = time.monotonic() - began, context.checkpoint.bytes_read
        speed = f", read at {read / seconds / 1e9:.2g} GB/s" if read else ""
        if not quiet:
            log.info("Weights: %s, in %.1f s%s", log_size(sum(sizes.values())), seconds, speed)
        self.model.after_load()
        context.checkpoint.close()
        for name, buffer in self.model.named_buffers():
            if buffer.is_meta:
                raise StartupError(
                    f"The buffer {name} has no values, because models are built on the meta "
                    "device. The model should compute it in after_load()."
                )
        for drafter in self.held[1:]:
            drafter.load(max_model_len)
        return self.model.eval()

    def _plan_drafter(self, source: ModelSource, registry: Registry) -> "PlannedModel":
        """It is sharded as the target's dense layers are, and has no stages."""
        platform = copy(self.context.platform)
        platform.settings = drafter_settings(platform.settings)
        try:
            return self.build(source, platform, registry, Groups(self.context.group), target=self)
        except StartupError as error:
            raise unsuitable(source.name, error) from None

    def _plan_layers(self, source: ModelSource, registry: Registry, obstacles: Obstacles) -> bool:
        """Returns whether every layer could be planned."""
        join_shared_experts(self.model, self.context)
        complete = True
        for name, layer in self._layers():
            try:
                layer.plan(self.context, name)
            except StartupError as error:
                complete = False
                obstacles.add(_of_fallback(error, source, registry) if source.fallback else error)
            except AttributeError:
                if complete:  # otherwise it has read a layer that could not be planned
                    raise
        return complete

    def _load_plain_parameters(self) -> None:
        for name, parameter in list(self.model.named_parameters()):
            values = self.context.read_tensor(name, parameter.shape)
            loaded = nn.Parameter(values, requires_grad=False)
            torch.utils.swap_tensors(parameter, loaded)

    def _layers(self) -> Iterator[tuple[str, Layer]]:
        layers = [(n, m) for n, m in self.model.named_modules() if isinstance(m, Layer)]
        yield from sorted(layers, key=lambda item: item[1].late)


def check_build(source: ModelSource, settings: EngineSettings, registry: Registry) -> None:
    """Raise what a rank would find wrong with the model's config, on any device."""
    groups = ParallelLayout.of(settings).groups()
    PlannedModel.build(source, ReferencePlatform(settings), registry, groups)


def _model_class(
    source: ModelSource, settings: EngineSettings, registry: Registry, target: PlannedModel | None
) -> Callable[[ModelConfig], Model]:
    if not (target and (path := registry.drafters[str(source.draft_method)].load_model)):
        entry = registry.models[FALLBACK if source.fallback else source.architecture]
        return registry.load(entry.load, settings)
    if target.context.groups.stages.size > 1:
        raise StartupError(
            'It reads layers of the target that -pp puts on other devices. Use -tp, or "method": '
            '"draft_model".'
        )
    kind = registry.load(path, settings)
    return lambda config: kind(config, target.model)


@contextmanager
def _building(source: ModelSource, final: bool = True) -> Iterator[None]:
    """Run a model's own code on the meta device. A `final` failure is one that no flag mends."""
    kind = UnsupportedModelError if final else StartupError
    try:
        with torch.device("meta"):
            yield
    except CoreError as error:
        raise kind(str(error)) from None
    except Exception as error:
        log.debug("Building the model failed", exc_info=True)
        raise kind(
            f"Cannot build a {source.architecture} from the config of {source.name}: "
            f"{summarize(error)}. --log-level debug shows where."
        ) from None


def _of_fallback(error: StartupError, source: ModelSource, registry: Registry) -> StartupError:
    """The fallback's error, with any reason why the model went there."""
    if isinstance(error, UnsupportedModelError) and source.architecture in registry.models:
        return StartupError(f"{cause(error)} Drop --model-impl transformers, to use Core's class.")
    error.args = (f"{error}{registry.faults()}",)
    return error


@contextmanager
def _share_of_cores(platform: Platform) -> Iterator[None]:
    """Weights are converted on the CPU, by all of a host's ranks at once.

    torch would give each rank a thread for every core of the machine.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, max(1, usable_cores() // platform.place.count)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _warn_of_unused_tensors(model: Model, checkpoint: Checkpoint) -> None:
    candidates = {name: [name] for name in checkpoint.unexpected()}
    if isinstance(checkpoint, ShardedCheckpoint):
        candidates = checkpoint.unused_by_decoder()
    unused = [
        stored
        for stored, names in candidates.items()
        if not any(fnmatch(name, pattern) for name in names for pattern in model.unused_tensors)
    ]
    if unused:
        log.warning(
            "The model has no use for %d of the checkpoint's tensors, such as %r. If that is "
            "not intended, config.json does not match the weights.",
            *(len(unused), unused[0]),
        )


def _keep_own_stage(
    model: Model, mtp: nn.Module | None, source: ModelSource, groups: Groups
) -> None:
    """Drop the blocks of other pipeline stages. The MTP layer belongs to the last stage."""
    stacks = [module for module in model.modules() if isinstance(module, Stack)]
    if groups.stages.size > 1 and len(stacks) != 1:
        owner = (
            f"the fallback for {source.architecture}" if source.fallback else source.architecture
        )
        raise StartupError(
            f"-pp needs a model's blocks in one core.layers.Stack, and {owner} has "
            f"{len(stacks)}. Use -tp."
        )
    for stack in stacks:
        stack.keep(groups.stages)
    if not groups.stages.last:
        for name in [name for name, module in model.named_modules() if module is mtp]:
            model.set_submodule(name, nn.Identity())


def _add_mtp(model: Model, source: ModelSource, settings: EngineSettings) -> nn.Module | None:
    if not settings.speculative_config or settings.speculative_config.method != "mtp":
        return None
    if (layer := model.add_mtp()) is None:
        raise StartupError(
            f'{source.name} has no MTP layer to draft with. Use "method": "ngram", which works '
            "with any model."
        )
    return layer
