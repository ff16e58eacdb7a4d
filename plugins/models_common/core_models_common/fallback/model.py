"""The model class that is declared for `"*"`: a hollow model, filled with Core's layers."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from core.errors import CoreError, StartupError, printable, summarize
from core.layers import Batch, Context, Embedding, Experts, Layer, LMHead, Model, ModelConfig
from core_models_common.fallback.admission import UnfitError, admit_config, admit_rope
from core_models_common.fallback.hollow import ExpertsPlaceholder, Hollow, Placeholder, Plain
from core_models_common.fallback.layers import GatheredAttention, GatheredLinear, StackedExperts
from core_models_common.fallback.names import Names
from core_models_common.fallback.probe import Probe

log = logging.getLogger("core.models_common")


class Fallback(Model, Layer):
    """Its layers depend on the checkpoint's names, so it makes and plans them in `plan`."""

    optional_prefix = ""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.config, self.architecture = config, str(config.architectures[0])
        self.attention, self.weighted = nn.ModuleList(), nn.ModuleList()

    def plan(self, context: Context, name: str) -> None:
        self.dtype = getattr(torch, context.dtype)
        with self._refusing():
            kind, config = admit_config(self.config, self.architecture)
            admit_rope(config, context.max_model_len)
            probe = Probe(Hollow(kind, deepcopy(config), torch.float32), context.max_model_len)
            self.hollow = Hollow(kind, config, self.dtype)
            self.hollow.split()
            names = Names(self.hollow, context.checkpoint.names())
            self._plan_matrices(context, names, probe.used)
        for experts in self.hollow.experts:
            if experts.name in probe.used:
                self._plan_experts(context, names, experts, probe.top_k[experts.name])
        for call in probe.attention:
            shape = (call.heads, call.kv_heads, call.width)
            self.attention.append(GatheredAttention(*shape, scale=call.scale, window=call.window))
            self.attention[-1].plan(context, f"{call.module}.attn")  # type: ignore[operator]
        self.stored = [self._plan_plain(context, names, plain) for plain in self.hollow.plain]

        ignored = self.hollow.model._keys_to_ignore_on_load_unexpected or ()
        self.unused_tensors += tuple(
            name
            for name in context.checkpoint.unexpected()
            if any(re.search(pattern, name) for pattern in ignored)
        )
        if context.platform.device.type == "cpu":
            self.max_captured = 4  # there, each capture keeps every temporary that torch made

    def nbytes(self, context: Context) -> int:
        return sum(plain.like.nbytes for plain in self.hollow.plain)

    def load(self, context: Context) -> None:
        if not (context.group.rank or context.groups.attention.rank):
            asked = context.platform.settings.model_impl == "transformers"
            log.log(
                logging.INFO if asked else logging.WARNING,
                "%s runs through transformers' code on Core's cache and kernels, %s. That is "
                "slower than a native class.",
                self.architecture,
                "as --model-impl asks" if asked else "since no plugin provides it",
            )
        hollow, device = self.hollow, context.platform.device
        wide = [*(hollow.model._keep_in_fp32_modules_strict or ())]
        wide += (hollow.model._keep_in_fp32_modules or ()) if self.dtype is torch.float16 else ()
        for plain, name in zip(hollow.plain, self.stored, strict=True):
            dtype = plain.like.dtype
            if not dtype.is_floating_point and context.checkpoint.synthetic:
                continue
            if any(re.search(each.replace("*", ".*"), plain.names[0]) for each in wide):
                dtype = torch.promote_types(dtype, torch.float32)
            value = context.read_tensor(name, plain.like.shape, dtype)
            for alias in plain.names:
                hollow.set(alias, value)
        hollow.model.to(device)
        for matrix in hollow.matrices:
            matrix.device = device

    def forward(self, batch: Batch) -> Tensor:
        layers = iter(self.attention)

        def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
            return next(layers)(q, k, v, batch)

        return self.hollow.hidden(batch.token_ids, batch.positions, attend)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.hollow.logits(hidden)

    def _plan_matrices(self, context: Context, names: Names, used: set[str]) -> None:
        head = getattr(self.hollow.model.get_output_embeddings(), "weight", None)
        embeddings: dict[int, Embedding] = {}
        layers: list[tuple[Layer, str]] = []
        matrices = (matrix for matrix in self.hollow.matrices if matrix.name in used)
        for matrix in sorted(matrices, key=lambda matrix: not matrix.lookup):
            layer: Layer
            rows, columns = matrix.shape[:: -1 if matrix.transposed else 1]
            if matrix.lookup:
                layer = embeddings[id(matrix.original)] = Embedding(rows, columns)
            elif matrix is head:
                shared = embeddings.get(id(matrix.original))
                own = f"{matrix.name}.weight" in names
                layer = LMHead(columns, rows, tied_to=None if own else shared)
            else:
                layer = GatheredLinear(columns, rows, transposed=matrix.transposed)
            matrix.run = partial(_look_up if matrix.lookup else self._multiply, layer)
            layers.append((layer, names.module(self._stored_twin(matrix, names).name)))
        for layer, name in layers:  # an embedding must know of its head by now
            self.weighted.append(layer)
            layer.plan(context, name)

    def _stored_twin(self, matrix: Placeholder, names: Names) -> Placeholder:
        """Tied matrices are stored once, under any of their names."""
        twins = (each for each in self.hollow.matrices if each.original is matrix.original)
        return next((m for m in (matrix, *twins) if f"{m.name}.weight" in names), matrix)

    def _plan_experts(
        self, context: Context, names: Names, experts: ExpertsPlaceholder, top_k: int
    ) -> None:
        keys = [f"{experts.name}.{each}" for each in ("gate_up_proj", "gate_up_proj", "down_proj")]
        kind, (name, parts) = Experts, names.experts(experts.name)
        if keys[0] in names:
            kind, parts = StackedExperts, tuple(map(names.tensor, keys))
        shape = (experts.hidden, experts.width, experts.count, top_k)
        layer = kind(*shape, activation=experts.activation, parts=(parts[0], parts[1], parts[2]))
        experts.run = partial(self._mix, layer)
        self.weighted.append(layer)
        layer.plan(context, name)

    def _plan_plain(self, context: Context, names: Names, plain: Plain) -> str:
        name = names.tensor(next((key for key in plain.names if key in names), plain.names[0]))
        dtype = context.checkpoint.expect(name, tuple(plain.like.shape))
        if plain.like.is_floating_point() and (dtype.itemsize == 1 or not dtype.is_floating_point):
            raise StartupError(
                f"{name} is quantised, and the transformers fallback reads routers and other small "
                "tensors only in full precision. Use the unquantised model, with -q."
            )
        return name

    def _multiply(self, layer: Layer, x: Tensor) -> Tensor:
        out = layer(x.reshape(-1, x.shape[-1]).to(self.dtype).contiguous())
        return out.view(*x.shape[:-1], -1).to(x.dtype)

    def _mix(self, layer: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routing = ids.int().contiguous(), weights.float().contiguous()
        return layer(x.to(self.dtype).contiguous(), routing).to(x.dtype)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except CoreError:
            raise
        except Exception as error:
            reason = str(error)
            if not isinstance(error, UnfitError):
                log.debug("The trial of the fallback failed", exc_info=True)
                reason = (
                    f"a trial fails with {summarize(error).rstrip('.')}. --log-level debug shows "
                    "where. If the config is sound, the model needs a plugin."
                )
            message = f"The transformers fallback cannot run {self.architecture}: {reason}"
            raise StartupError(printable(message)) from None


def _look_up(layer: Layer, ids: Tensor) -> Tensor:
    return layer(ids.flatten().int()).view(*ids.shape, -1)
