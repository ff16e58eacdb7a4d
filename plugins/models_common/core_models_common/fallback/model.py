"""The model class that is declared for `"*"`: a skeleton filled with Core's layers."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from core.errors import CoreError, StartupError, UnsupportedModelError, printable, summarize
from core.layers import (
    Batch,
    Context,
    Embedding,
    Experts,
    Layer,
    LMHead,
    Model,
    ModelConfig,
    StackedLayout,
)
from core_models_common.fallback.attention import AttentionCall
from core_models_common.fallback.checks import FallbackError, rope_limit, transformers_model
from core_models_common.fallback.experts import ExpertsPlaceholder
from core_models_common.fallback.layers import GatheredAttention, GatheredLinear, RenamedExperts
from core_models_common.fallback.names import NameMap
from core_models_common.fallback.probe import Probe
from core_models_common.fallback.skeleton import MatrixPlaceholder, Skeleton, SmallTensor

log = logging.getLogger("core.models_common")


class Fallback(Model, Layer):
    """A model that runs transformers' code around Core's layers.

    Those layers depend on the checkpoint's names, so they are created in `plan`.
    """

    optional_prefix = ""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.config, self.architecture = config, str(config.architectures[0])
        self.attention, self.weight_layers = nn.ModuleList(), nn.ModuleList()

    def plan(self, context: Context, name: str) -> None:
        self.dtype = getattr(torch, context.dtype)
        with self._reporting_refusal():
            kind, config = transformers_model(self.config, self.architecture)
            max_len, too_long = rope_limit(config, context.max_model_len)
            probe = Probe(Skeleton(kind, deepcopy(config), torch.float32), max_len)
            self.skeleton = Skeleton(kind, config, self.dtype)
            self.skeleton.split()
            names = NameMap(self.skeleton, context.checkpoint)
            self._plan_matrices(context, names, probe.used)
            for call in probe.attention:
                self._plan_attention(context, names, call)
        if too_long:  # only now is it known that a shorter length would do
            raise StartupError(self._refusal(f"{too_long}. Pass --max-model-len {max_len}."))
        for experts in self.skeleton.experts:
            if experts.name in probe.used:
                self._plan_experts(context, names, experts, probe.top_k[experts.name])
        self.small_names = [
            self._plan_small_tensor(context, names, small) for small in self.skeleton.small_tensors
        ]

        ignored = self.skeleton.model._keys_to_ignore_on_load_unexpected or ()
        self.unused_tensors += tuple(
            name
            for name in context.checkpoint.unexpected()
            if any(re.search(pattern, name) for pattern in ignored)
        )
        if context.platform.device.type == "cpu":
            self.max_captured = 4  # there, each capture keeps every temporary that torch made

    def nbytes(self, context: Context) -> int:
        return sum(small.like.nbytes for small in self.skeleton.small_tensors)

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
        skeleton, device = self.skeleton, context.platform.device
        wide = [*(skeleton.model._keep_in_fp32_modules_strict or ())]
        wide += (skeleton.model._keep_in_fp32_modules or ()) if self.dtype is torch.float16 else ()
        for small, name in zip(skeleton.small_tensors, self.small_names, strict=True):
            dtype = small.like.dtype
            if not dtype.is_floating_point and context.checkpoint.synthetic:
                continue
            if any(re.search(each.replace("*", ".*"), small.names[0]) for each in wide):
                dtype = torch.promote_types(dtype, torch.float32)
            value = context.read_tensor(name, small.like.shape, dtype)
            for alias in small.names:
                skeleton.set(alias, value)
        skeleton.model.to(device)
        for matrix in skeleton.matrices:
            matrix.device = device

    def forward(self, batch: Batch) -> Tensor:
        layers, self._rows = iter(self.attention), len(batch.token_ids)

        def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
            return next(layers)(q, k, v, batch)

        return self.skeleton.hidden(batch.token_ids, batch.positions, attend)

    def logits(self, hidden: Tensor) -> Tensor:
        self._rows = len(hidden)
        return self.skeleton.logits(hidden)

    def _plan_matrices(self, context: Context, names: NameMap, used: set[str]) -> None:
        head = getattr(self.skeleton.model.get_output_embeddings(), "weight", None)
        embeddings: dict[int, Embedding] = {}
        layers: list[tuple[Layer, str]] = []
        matrices = (matrix for matrix in self.skeleton.matrices if matrix.name in used)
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
            layers.append((layer, names.module(self._stored_alias(matrix, names).name)))
        for layer, name in layers:  # an embedding must know of its head by now
            self.weight_layers.append(layer)
            layer.plan(context, name)

    def _stored_alias(self, matrix: MatrixPlaceholder, names: NameMap) -> MatrixPlaceholder:
        """Tied matrices are stored once, under any of their names."""
        tied = (each for each in self.skeleton.matrices if each.original is matrix.original)
        return next((m for m in (matrix, *tied) if f"{m.name}.weight" in names), matrix)

    def _plan_attention(self, context: Context, names: NameMap, call: AttentionCall) -> None:
        module, _, sinks = names.tensor(f"{call.module}.sinks").rpartition(".")
        layer = GatheredAttention(
            *(call.heads, call.kv_heads, call.head_dim),
            scale=call.scale,
            window=call.window,
            chunked=call.chunked,
            sinks=call.sinks is not None and sinks,
            soft_cap=call.soft_cap,
        )
        self.attention.append(layer)
        layer.plan(context, f"{module}.attn")

    def _plan_experts(
        self, context: Context, names: NameMap, experts: ExpertsPlaceholder, top_k: int
    ) -> None:
        shape = (experts.hidden, experts.width, experts.count, top_k)
        options: dict[str, Any] = {
            "activation": experts.activation,
            "swiglu": experts.swiglu,
            "bias": experts.bias,
            "weight_inputs": experts.weight_inputs,
        }
        if per_expert := names.per_expert(experts.name):
            name, layer = per_expert[0], Experts(*shape, parts=per_expert[1], **options)
        else:
            gate_up, down = (f"{experts.name}.{each}" for each in ("gate_up_proj", "down_proj"))
            transposed = experts.transposed != (gate_up in names.transposed)
            layout = StackedLayout(transposed, experts.interleaved)
            layer = RenamedExperts(*shape, stacked=layout, **options)
            layer.tensors = names.tensor(gate_up), names.tensor(down)
            parent, _, last = layer.tensors[0].rpartition(".")
            name = parent if last == "gate_up_proj" else experts.name
        experts.run = partial(self._mix, layer)
        self.weight_layers.append(layer)
        layer.plan(context, name)

    def _plan_small_tensor(self, context: Context, names: NameMap, small: SmallTensor) -> str:
        name = names.tensor(next((key for key in small.names if key in names), small.names[0]))
        dtype = context.checkpoint.expect(name, tuple(small.like.shape))
        if small.like.is_floating_point() and (dtype.itemsize == 1 or not dtype.is_floating_point):
            raise StartupError(
                f"{name} is quantised, and the transformers fallback reads routers and other small "
                "tensors only in full precision. Use the unquantised model, with -q."
            )
        return name

    def _multiply(self, layer: Any, x: Tensor) -> Tensor:
        if layer._lora and x.shape[:-1].numel() != self._rows:
            raise StartupError(
                f"{self.architecture} has a projection that does not take one row for each token, "
                "and so cannot have adapters. Name the others with --lora-target-modules."
            )
        out = layer(x.reshape(-1, x.shape[-1]).to(self.dtype).contiguous())
        return out.view(*x.shape[:-1], -1).to(x.dtype)

    def _mix(self, layer: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        routing = ids.int().contiguous(), weights.float().contiguous()
        return layer(x.to(self.dtype).contiguous(), routing).to(x.dtype)

    @contextmanager
    def _reporting_refusal(self) -> Iterator[None]:
        try:
            yield
        except CoreError:
            raise
        except Exception as error:
            reason = str(error)
            if not isinstance(error, FallbackError):
                log.debug("The fallback's self-check failed", exc_info=True)
                reason = (
                    f"its self-check fails with {summarize(error).rstrip('.')}. "
                    "--log-level debug shows where. If the config is sound, the model needs a "
                    "plugin."
                )
            raise UnsupportedModelError(self._refusal(reason)) from None

    def _refusal(self, reason: str) -> str:
        return printable(f"The transformers fallback cannot run {self.architecture}: {reason}")


def _look_up(layer: Layer, ids: Tensor) -> Tensor:
    return layer(ids.flatten().int()).view(*ids.shape, -1)
