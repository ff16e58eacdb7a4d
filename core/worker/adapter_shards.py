"""Matches an adapter's tensors to a model's layers, and cuts out this rank's part of them."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from core.errors import summarize
from core.ipc import heartbeat
from core.layers import Context, Model
from core.layers.lora import Factors, LoraLayer, LoraShard
from core.loading.names import TensorNames, find_decoder_prefix
from core.loading.peft import CONFIG, AdapterError, StoredTensor, StoredUpdate, list_names

Shards = dict[LoraLayer, LoraShard]
"""An adapter as one rank holds it on the host."""

_COMPARED_ROWS = 4096  # at a time


class _Finder:
    """A `FindFactors` over one adapter, which notes the updates that it has handed out."""

    def __init__(self, updates: Iterable[StoredUpdate], model: Model) -> None:
        self.updates = {update.module: update for update in updates}
        self.used: set[str] = set()
        self._names = _names(model, self.updates)

    def __call__(self, module: str, outputs: int, inputs: int, stack: int = 1) -> Factors | None:
        aliases = (alias for alias in self._names.aliases(module) if alias in self.updates)
        if not (update := self.updates.get(next(aliases, ""))):
            return None
        self.used.add(update.module)
        rank = update.rank
        if transposed := update.maybe_transposed and self._is_transposed(update, outputs, inputs):
            outputs, inputs = inputs, outputs
        a = _values(update.a, (stack * rank, inputs)).view(stack, rank, inputs)
        b = _values(update.b, (outputs, rank * stack)).view(outputs, rank, stack)
        a, b = (b.permute(2, 1, 0), a) if transposed else (a, b.permute(2, 1, 0))
        return Factors(a, b * update.scale)

    def _is_transposed(self, update: StoredUpdate, outputs: int, inputs: int) -> bool:
        """A stack's shape says which way round it is. A square one follows its layer's other."""
        if outputs != inputs:
            return update.a.shape[1:] == (outputs,)
        layer, _, name = update.module.rpartition(".")
        down = name == "down_proj"
        other = self.updates.get(f"{layer}.{'gate_up_proj' if down else 'down_proj'}")
        if not other or other.a.shape[1:] == other.b.shape[:1]:
            raise AdapterError(
                f"Its update of {list_names([update.module])} is square, and its peft_version is "
                "below 0.19.1, so it may be transposed. Merge it into the model with the PEFT "
                "that trained it, and serve that."
            )
        hidden_side = other.a.shape[1:] if down else other.b.shape[:1]
        return hidden_side != (inputs,)


def cut_adapter(
    updates: Iterable[StoredUpdate], model: Model, context: Context
) -> tuple[Shards, list[str]]:
    """Return this rank's shards, and the names of the tensors for which it has no layer."""
    find, shards = _Finder(updates, model), {}
    for layer in context.lora:
        if shard := layer.shard(find):
            if not (shard.a.isfinite().all() and shard.b.isfinite().all()):
                raise AdapterError(
                    f"It has values beyond the range of {layer.spec.weight_dtype}. Start with "
                    "--lora-dtype float32."
                )
            shards[layer] = shard
        heartbeat.tick()
    unused = (update for module, update in find.updates.items() if module not in find.used)
    return shards, [tensor.name for update in unused for tensor in (update.a, update.b)]


def changed_copies(
    tensors: Mapping[str, StoredTensor], model: Model, context: Context
) -> list[str]:
    """The names of the tensors that are not known to be copies of the embedding or of the head."""
    names, checkpoint, left = _names(model, tensors), context.checkpoint, dict(tensors)
    for part, packing in context.parts.items():
        if part.role not in ("embedding", "head"):
            continue
        tied = ["lm_head.weight"] if part.role == "head" else []
        for alias in {each for name in (part.tensor, *tied) for each in names.aliases(name)}:
            if alias not in left or left[alias].shape != (part.outputs, part.inputs):
                continue
            # Quantised or random weights cannot be compared, but PEFT's base layers are frozen.
            comparable = not (packing.scale or checkpoint.synthetic)
            frozen = ".base_layer." in left[alias].name
            if _is_copy(left[alias], context, part.tensor) if comparable else frozen:
                del left[alias]
    checkpoint.close()
    return [tensor.name for tensor in left.values()]


def _is_copy(stored: StoredTensor, context: Context, name: str) -> bool:
    """Whether it equals the checkpoint's tensor, but for a rounding to 16 bits."""
    for index, copy in enumerate(_tensor(stored).split(_COMPARED_ROWS)):
        original = torch.empty(copy.shape)
        try:
            context.checkpoint.read_into(original, name, index * _COMPARED_ROWS)
        except Exception as error:  # the served weights are untouched, so the rank can serve on
            context.checkpoint.close()
            raise AdapterError(
                f"Its tensor {list_names([stored.name])} cannot be compared with the base model's, "
                "whose files have changed or gone. Restore them, or save the adapter with "
                f"save_embedding_layers=False. Reading them failed with {summarize(error)}"
            ) from None
        heartbeat.tick()
        if not torch.allclose(copy.float(), original, rtol=2**-7, atol=1e-6):
            return False
    return True


def _names(model: Model, stored: Iterable[str]) -> TensorNames:
    """An adapter may have been trained on the decoder alone, or on a wrapper around it."""
    prefix = find_decoder_prefix(stored)
    return TensorNames(model.optional_prefix, prefix, True, model.other_names)


def _tensor(stored: StoredTensor) -> Tensor:
    dtype = getattr(torch, stored.dtype)
    return torch.frombuffer(bytearray(stored.data), dtype=dtype).view(stored.shape)


def _values(stored: StoredTensor, shape: tuple[int, int]) -> Tensor:
    name = list_names([stored.name])
    if stored.shape != shape:
        raise AdapterError(
            f"Its tensor {name} has the shape {list(stored.shape)}, where this model and the rank "
            f"in {CONFIG} need {list(shape)}. Serve the base model that it was trained on."
        )
    if not (values := _tensor(stored).float()).isfinite().all():
        raise AdapterError(f"Its tensor {name} holds NaN or infinity. Use another checkpoint.")
    return values
