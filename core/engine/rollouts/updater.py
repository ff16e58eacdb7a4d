"""Replaces one rank's weights in place.

An update is loaded just as a checkpoint is at start-up, into a second copy of the model that has
the same kernels. So it is sharded, quantised and repacked alike. Only when every rank has loaded it
are the tensors copied over the served ones, whose addresses the captured steps hold.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatch

import torch
from msgspec import structs
from torch import Tensor

from core.engine.meta_model import MetaModel
from core.engine.rollouts.commands import WeightVersion
from core.engine.rollouts.model_tensors import all_weights, corresponding, own_weights
from core.engine.rollouts.update_checkpoint import (
    ServedDtypes,
    UpdateCheckpoint,
    check_values,
    row_spans,
)
from core.engine.weight_files import FileStamp, stamp_weights
from core.errors import CoreError, StartupError, summarize
from core.ipc import heartbeat
from core.layers import Context, Embedding, Layer, LMHead, Model
from core.layers.lora import LoraLayers
from core.layers.quantized_inputs import QuantizedInputs
from core.layers.vision import find_tower
from core.loading.checkpoints import open_checkpoint
from core.loading.context import open_format
from core.loading.model import PlannedModel
from core.loading.shards import ShardedCheckpoint
from core.loading.source import ModelSource
from core.log import size
from core.platforms import ReleasableMemory, host_memory
from core.platforms.resources import release_freed_memory
from core.plugins import Registry
from core.weights import Checkpoint

log = logging.getLogger(__name__)

_HEAD = "lm_head.weight"
_OTHER_FORMAT = "Send the format that the engine started from."


class WeightUpdater:
    """Checks, stages and applies updates on one rank. Only `apply` changes the served model."""

    def __init__(self, meta_model: MetaModel, registry: Registry, loaded_len: int) -> None:
        """`loaded_len` is the `max_model_len` for which the served model was loaded."""
        self._served = meta_model.planned
        self._source = structs.replace(meta_model.source, drafter=None)  # which is not updated
        if refusal := self._served.image_refusal:
            self._source = structs.replace(self._source, vision=refusal)
        self._platform, self._registry, self._loaded_len = meta_model.platform, registry, loaded_len
        self.checkpoint = self._served.context.checkpoint
        """The checkpoint of the weights that are served."""
        self._warned_of_rounding = False
        self._start_stamps = stamp_weights(self._source, [])
        self._checked: tuple[WeightVersion, PlannedModel] | None = None
        self._staged: tuple[WeightVersion, Checkpoint] | None = None
        # The pairs of a new and a served tensor, by the address of the new one's storage.
        self._copies: defaultdict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._staged_weights: dict[int, Tensor] = {}

    def check(self, version: WeightVersion, rank: int, ranks: int) -> list[str]:
        """Check an update's names and shapes, and this rank's share of its values.

        Returns its tensors that this rank has no use for. It runs no collective, so one rank's
        refusal leaves no other waiting.
        """
        self.discard()
        with _refusing():
            planned = self._plan(version)
            if not isinstance(checkpoint := planned.context.checkpoint, UpdateCheckpoint):
                return []
            newest, context = checkpoint.newest, self._served.context
            dtypes = {context.dtype, *(packing.element for packing in context.parts.values())}
            narrowest = torch.float16 if "float16" in dtypes else torch.bfloat16
            for name in newest.names()[rank::ranks]:
                check_values(newest, name, narrowest)
            self._check_tied_head(checkpoint)
            _check_stored_head(planned, newest)
            self._warn_of_rounding(newest)
            self._checked = version, planned
            return self._unused(checkpoint, partial=version.is_partial)

    def stage(self, version: WeightVersion) -> None:
        """Load an update beside the served weights, unless that is done already."""
        if self._staged and self._staged[0] == version:
            return
        checked = self._checked
        self.discard()
        with _refusing():
            planned = checked[1] if checked and checked[0] == version else self._plan(version)
            try:
                self._pair(planned.load(self._loaded_len, self._on_layer_loaded))
                self._check_files(version)  # in case they changed while they were read
            except Exception:
                self.discard()
                raise
        self._staged = version, planned.context.checkpoint

    @torch.no_grad()
    def apply(self) -> None:
        """Copy what is staged over the served tensors, freeing each piece as it goes."""
        assert self._staged
        _, self.checkpoint = self._staged
        while self._copies:
            address, pairs = self._copies.popitem()
            for new, served in pairs:
                distinct = tuple(slice(None if stride else 1) for stride in served.stride())
                served[distinct].copy_(new[distinct])  # an expanded tensor cannot be written whole
            self._free(address)
            heartbeat.tick()
        if tower := find_tower(self._served.model):
            tower.cache.clear()
        self.discard()

    def discard(self) -> None:
        self._checked = self._staged = None
        self._copies.clear()
        for address in list(self._staged_weights):
            self._free(address)
        release_freed_memory()

    def files_changed(self, version: WeightVersion) -> bool:
        try:
            self._check_files(version)
        except CoreError:
            return True
        return False

    def _plan(self, version: WeightVersion) -> PlannedModel:
        """Plan a second copy of the model, on the served one's sites and the version's files."""
        served, source, registry = self._served.context, self._source, self._registry
        self._check_files(version)
        needed, free = self._served.nbytes(), host_memory()[1] // self._platform.place.count
        if needed > free:
            raise CoreError(
                f"It is staged in host memory, where a rank needs {size(needed)} and has "
                f"{size(free)}. Free some, as sleep(level=2) does after sleep(level=1) or on a CPU."
            )

        def make_context(model: Model) -> Context:
            dtype = str(source.config.get("dtype") or "float32")
            checkpoints = [
                open_checkpoint(_of(source, each), model, registry, dtype)
                for each in version.updates
            ]
            if version.includes_start:
                checkpoints.append(open_checkpoint(source, model, registry, dtype))
            checkpoint = checkpoints[0]
            if version.updates:
                checkpoint = UpdateCheckpoint(checkpoints, [_HEAD] * bool(self._tied_embedding()))
            weights = open_format(source, checkpoint, self._platform.settings, registry)
            return replace(
                served,
                checkpoint=checkpoint,
                format=ServedDtypes(weights, served.parts),
                sites=dict(served.sites),
                parts={},
                quantized_inputs=QuantizedInputs(),
                lora=LoraLayers(),  # never allocated, so the served adapters stay as they are
            )

        with heartbeat.excused():
            planned = PlannedModel.build(
                source, self._platform, registry, served.groups, make_context
            )
        if planned.image_refusal:
            raise CoreError(
                f"{planned.image_refusal} To keep the tower as it is, pass partial=True."
            )
        if unknown := [s for key, s in planned.context.sites.items() if key not in served.sites]:
            raise CoreError(f"It would need another kernel, {unknown[0].name}. {_OTHER_FORMAT}")
        return planned

    def _check_files(self, version: WeightVersion) -> None:
        files = [(_of(self._source, stamps), stamps) for stamps in version.updates]
        for source, stamps in files + [(self._source, self._start_stamps)] * version.includes_start:
            for stamp in stamps:
                try:
                    stamp_weights(structs.replace(source, shards=[stamp.path]), [stamp])
                except StartupError:
                    raise CoreError(
                        f"{stamp.path} has changed since it was first read, or this host lacks it."
                    ) from None

    def _tied_embedding(self) -> Embedding | None:
        embeddings = (each for each in self._served.model.modules() if isinstance(each, Embedding))
        return next((each for each in embeddings if each.part.role == "head"), None)

    def _check_tied_head(self, checkpoint: UpdateCheckpoint) -> None:
        """A trainer's `state_dict` lists a tied head too, which must then equal the embedding."""
        if not (embedding := self._tied_embedding()) or _HEAD not in (newest := checkpoint.newest):
            return
        name = embedding.part.tensor
        if checkpoint.describe(name) != newest.describe(_HEAD) or not all(
            torch.equal(checkpoint.read(name, rows), newest.read(_HEAD, rows))
            for rows in row_spans(newest, _HEAD)
        ):
            raise CoreError(f"Its {_HEAD} differs from {name}, but the model ties the two.")

    def _warn_of_rounding(self, newest: Checkpoint) -> None:
        """An engine that computes in fp32 may still store 16-bit matrices, as it found them."""
        context = self._served.context
        rounded = [
            packing.element
            for part, packing in context.parts.items()
            if packing.element in ("bfloat16", "float16") and part.tensor in newest
            if newest.describe(part.tensor)[0] == torch.float32
        ]
        if rounded and context.dtype == "float32" and not self._warned_of_rounding:
            self._warned_of_rounding = True
            log.warning(
                "The update's fp32 matrices are rounded to %s, which the engine started with, so "
                "its logprobs will differ from the trainer's. To keep fp32, start from an fp32 "
                "checkpoint, or with --load-format dummy --hf-overrides %r.",
                *(rounded[0], '{"dtype": "float32"}'),
            )

    def _unused(self, checkpoint: UpdateCheckpoint, partial: bool) -> list[str]:
        """A whole checkpoint may also hold what the model ignored at start-up."""
        unexpected, newest = checkpoint.unexpected(), checkpoint.newest
        if partial or not isinstance(newest, ShardedCheckpoint):
            return unexpected
        spellings, ignored = newest.unused_by_decoder(), self._served.model.unused_tensors
        at_start = set(self._served.context.checkpoint.unexpected())
        return [
            name
            for name in unexpected
            if name in spellings and name not in at_start
            if not any(fnmatch(each, pattern) for each in spellings[name] for pattern in ignored)
        ]

    def _on_layer_loaded(self, layer: Layer) -> None:
        """Move a layer's matrices to the host, since a device has no room for two models. They
        stay if the model computes from them in `after_load`."""
        stays = type(self._served.model).after_load is not Model.after_load
        for tensor in own_weights(layer):
            if not stays:
                tensor.data = tensor.cpu()
            if tensor.is_cpu:
                self._staged_weights[tensor.untyped_storage().data_ptr()] = tensor

    def _pair(self, model: Model) -> None:
        """Find the served tensor for each new one."""
        for path, new, served in corresponding(model, self._served.model):
            if isinstance(new, float):
                # A weight's `input_scale` matters only through its quantiser, which has a copy.
                if new != served and not path.endswith(".input_scale"):
                    raise CoreError(
                        f"It changes {path} from {served} to {new}. Captured steps hold static "
                        "scales as constants, so keep those, or use dynamic ones."
                    )
            elif new.is_meta:
                continue
            elif not isinstance(served, Tensor) or (new.shape, new.dtype) != (
                served.shape,
                served.dtype,
            ):
                raise CoreError(f"It gives {path} another layout. {_OTHER_FORMAT}")
            else:
                self._copies[new.untyped_storage().data_ptr()].append((new, served))
        written = {id(served) for pairs in self._copies.values() for _, served in pairs}
        if not written >= set(map(id, all_weights(self._served.model))):
            raise CoreError(f"It leaves some of the model's matrices unwritten. {_OTHER_FORMAT}")

    def _free(self, address: int) -> None:
        """Dropping the tensor would not do: it may lie in an arena that the served model keeps."""
        if (tensor := self._staged_weights.pop(address, None)) is not None:
            ReleasableMemory.on_host([tensor]).release()


def _check_stored_head(planned: PlannedModel, newest: Checkpoint) -> None:
    """Older files may store a head that the config ties. It would not follow a new embedding."""
    context, alone = planned.context, replace(planned.context, checkpoint=newest)
    for head in (each for each in planned.model.modules() if isinstance(each, LMHead)):
        if not head.is_tied(alone) or head.is_tied(context):
            continue
        if (name := head.embedding[0].part.tensor) in newest:
            raise CoreError(
                f"It has {name} but no {_HEAD}. The config ties the two, but the served "
                "checkpoint stores both, so the head would stay as it is. Send both, as "
                "state_dict() does."
            )


def _of(source: ModelSource, files: list[FileStamp]) -> ModelSource:
    return structs.replace(source, shards=[each.path for each in files], commit=None)


@contextmanager
def _refusing() -> Iterator[None]:
    """The served model is untouched so far, so no failure here is a reason to restart."""
    try:
        yield
    except CoreError:
        raise
    except Exception as error:
        log.debug("Loading the update failed", exc_info=True)
        raise CoreError(f"Loading it failed with {summarize(error)}.") from None
