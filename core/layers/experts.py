"""The experts of a mixture-of-experts layer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from core import ops
from core.errors import StartupError
from core.layers.input_quantizer import InputQuantizer
from core.layers.layer import Context, Layer
from core.layers.lora import ExpertsLora, adapts
from core.layers.mlp import MLP, GatedMLP
from core.layers.router import Router, Routing, SharedExpertGate
from core.layers.rowwise import activation_kind
from core.layers.token_exchange import TokenExchange
from core.ops.experts import experts_options
from core.parallel.shares import Share, split, whole
from core.weights import Part, Weight
from core.weights.matrix import Matrix

_GATE, _UP, _DOWN = range(3)


@dataclass(frozen=True)
class StackedLayout:
    """The layout of a checkpoint that stores all of a layer's experts in two tensors, shaped
    [experts, 2 * width, hidden] and [experts, hidden, width]."""

    transposed: bool = False
    """Whether each unquantised matrix is stored as [inputs, outputs]."""
    interleaved: bool = False
    """Whether gate and up rows alternate. Otherwise all the gate's rows come first."""
    names: tuple[str, str] = ("gate_up_proj", "down_proj")
    """The two tensors' names within the layer. The biases of NAME are NAME_bias."""


def _has_partial(mlp: GatedMLP | MLP) -> bool:
    """A subclass with its own `forward` may compute anything after its last projection."""
    return type(mlp).forward in (MLP.forward, GatedMLP.forward)


class Experts(Layer):
    """A set of MLPs, of which each token goes through `top_k`.

    `hidden` is the hidden size, `width` an expert's intermediate size, and `count` their number.
    Ranks hold a slice of every expert's width or, with expert parallelism, some whole experts.
    """

    def __init__(
        self,
        hidden: int,
        width: int,
        count: int,
        top_k: int,
        *,
        activation: str = "silu",
        parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        joined: bool = False,
        shared: GatedMLP | MLP | None = None,
        shared_gate: SharedExpertGate | None = None,
        gated: bool = True,
        bias: bool = False,
        swiglu: ops.Swiglu | None = None,
        weight_inputs: bool = False,
        stacked: StackedLayout | None = None,
        router: Router | None = None,
    ) -> None:
        """`parts` names an expert's gate, up and down projections, as in `experts.7.gate_proj`.
        If `joined`, each is instead one tensor [count * width, hidden] for all experts. With
        `stacked`, the checkpoint's stacked tensors are read if it has them.

        `shared` is a sibling module that every token goes through. This layer runs it, scales it
        by the sigmoid of `shared_gate` if there is one, and adds it to the result. If `router` is
        the sibling whose result it is always given, `shared` may run as one more routed expert.

        Experts that are not `gated` have no gate projection. `swiglu` replaces the activation.
        With `weight_inputs`, a routing weight scales the expert's input and not its output.
        """
        super().__init__()
        self.hidden, self.width, self.count, self.top_k = hidden, width, count, top_k
        self.parts, self.joined, self.stacked = parts, joined, stacked
        self.kind = "silu" if swiglu else activation_kind(activation)
        self.gated, self.has_bias, self.swiglu = gated, bias, swiglu
        self.weight_inputs = weight_inputs
        self.siblings = (shared, shared_gate, router)  # in a tuple, so as not to be submodules
        self._routed = count
        self._stacks = ("gate_up_proj" if gated else "up_proj", "down_proj")  # in transformers

    def hold_shared(self, count: int, parts: Mapping[int, Part]) -> None:
        """Take the shared expert as `count` more experts. `parts` are its projections."""
        self.count, self.top_k = self.count + count, self.top_k + count
        self.siblings, self._shared_parts = (None, None, None), parts

    def plan(self, context: Context, name: str) -> None:
        self.group = context.groups.experts
        if not (self.stacked or self.joined) and f"{name}.down_proj" in context.checkpoint:
            # Whatever the family's checkpoints have, transformers stacks the experts in memory.
            self.stacked = StackedLayout(names=self._stacks)
        self.local, inner = whole(self.count), split(self.width, context.format.granule, self.group)
        if context.platform.settings.enable_expert_parallel:
            self.local, inner = split(self.count, 1, self.group), whole(self.width)
        gate_up = Part("", self.width, self.hidden, row_share=inner)
        down = Part("", self.hidden, self.width, transposed=self.joined, column_share=inner)
        self.matrices = [
            self._plan_matrix(context, name, [_GATE, _UP] if self.gated else [_UP], gate_up),
            self._plan_matrix(context, name, [_DOWN], down),
        ]
        self._quantizers = [InputQuantizer.of(matrix, context) for matrix in self.matrices]
        self.input_quantizer = self._quantizers[0]
        self._lora = self._plan_lora(context, name)
        self._plan_sites(context, inner.width)

        self._all_reduce, shared = context.collective(ops.all_reduce, self.hidden), self.siblings[0]
        self._ends_in_sum = bool(self._all_reduce) and (shared is None or _has_partial(shared))
        self._exchange = None
        if context.groups.attention.size > 1:
            per_rank = self.local.width if self._spec.partial else 0
            self._exchange = TokenExchange(context, self.hidden, self.top_k, per_rank)

    def locate(self, name: str, expert: int, projection: int, like: Part) -> Part:
        """Return where the checkpoint has an expert's gate (0), up (1) or down (2) projection."""
        each = self.parts[projection]
        slab = (f"{name}.{each}", expert, self._routed) if self.joined else None
        part = replace(like, module=f"{name}.{expert}.{each}", slab=slab)
        if not (stacked := self.stacked):
            return part
        slab = (f"{name}.{stacked.names[projection == _DOWN]}", expert, self._routed)
        part = replace(part, slab=slab, transposed=stacked.transposed)
        if projection == _DOWN or not self.gated:
            return part
        return replace(part, section=(projection, 2), interleaved=stacked.interleaved)

    def _locate_shared(self, expert: int, projection: int, like: Part) -> Part:
        """A shared expert that is wider than the others is cut into several."""
        part, start = self._shared_parts[projection], (expert - self._routed) * self.width
        if projection == _DOWN:  # a grid would mean that other ranks hold the rest of its rows
            return replace(part, column_share=replace(like.columns + start, grid=like.columns.grid))
        return replace(part, row_share=like.rows + start)

    def _plan_matrix(
        self, context: Context, name: str, projections: list[int], like: Part
    ) -> Matrix:
        """Plan one stack of matrices, with those projections of every local expert."""
        parts = []
        for slot in range(self.local.start, self.local.start + self.local.width):
            expert = min(slot, self.count - 1)  # a slot past the last expert is all padding
            rows = like.row_share if slot < self.local.stop else Share(0, 0, like.outputs)
            own = replace(like, row_share=rows)
            if expert < self._routed:
                parts += [self.locate(name, expert, each, own) for each in projections]
            else:
                parts += [self._locate_shared(expert, each, own) for each in projections]
        for part in parts if self.has_bias else ():
            part.expect_bias(context.checkpoint)
        matrix, *others = context.plan_matrices(parts, stack=self.local.width)
        if others:
            raise StartupError(
                f"{others[0].parts[0][0].module} is {others[0].packing}, but {parts[0].module} "
                f"is {matrix.packing}. The experts of a layer must share one format."
            )
        return matrix

    def _plan_lora(self, context: Context, name: str) -> list[ExpertsLora]:
        """Under DP attention there is none: tokens come from ranks whose slots differ."""
        if not adapts(context, "experts") or context.groups.attention.size > 1:
            return []
        top_k = 1 if self.weight_inputs else self.top_k
        return [
            ExpertsLora(
                *(context, [part for part, _ in matrix.parts], f"{name}.{parameter}"),
                count=self.count,
                local=self.local,
                top_k=top_k,
            )
            for matrix, parameter in zip(self.matrices, self._stacks, strict=True)
        ]

    def _plan_sites(self, context: Context, inner: int) -> None:
        dtype, local = context.dtype, self.local.width
        top_k = 1 if self.weight_inputs else self.top_k
        self._spec = ops.ExpertsSpec(
            dtype,
            width=self.hidden,
            inner=inner,
            experts=local,
            top_k=top_k,
            kind=self.kind,
            gate_up=self.matrices[0].packing,
            down=self.matrices[1].packing,
            partial=local < self.count,
            gated=self.gated,
            bias=self.has_bias,
            swiglu=self.swiglu,
            lora=bool(self._lora),
        )
        self.fusion = context.site(ops.experts, self._spec)

        unfused = partial(context.site, unless=self.fusion)
        mixture = ops.MixtureSpec(dtype, self.hidden, local, top_k)
        if self._spec.partial:
            self._localize = context.site(ops.local_experts, mixture)
        self._dispatch = unfused(ops.dispatch, mixture)
        self._combine = unfused(ops.combine, mixture)
        activation = ops.ActivationSpec(dtype, self.kind, inner, self.gated, self.swiglu)
        self._activation = unfused(ops.activation, activation)
        self._grouped = []
        for matrix in self.matrices:
            shape = (matrix.outputs // local, matrix.inputs)
            rounded = context.platform.quantization.rounds_input(matrix.packing)
            spec = ops.LinearSpec(dtype, *shape, matrix.packing, False, rounded, self.has_bias)
            self._grouped.append(unfused(ops.grouped_linear, spec))

        def scaling(kind: str) -> ops.Site:
            return context.site(ops.gated_mul, ops.GateSpec(dtype, kind, self.hidden, "token"))

        if self.weight_inputs:
            self._scale_input = scaling("identity")
        if self.siblings[1]:
            self._scale_shared = scaling("sigmoid")

    def nbytes(self, context: Context) -> int:
        biases = sum(matrix.outputs for matrix in self.matrices) if self.has_bias else 0
        weights = sum(matrix.nbytes for matrix in self.matrices)
        return weights + biases * getattr(torch, context.dtype).itemsize

    def work(self, tokens: int) -> tuple[float, float]:
        touched = 1 - (1 - self.top_k / self.count) ** tokens  # if routing is uniform
        size = sum(matrix.nbytes for matrix in self.matrices)
        elements = sum(matrix.outputs * matrix.inputs for matrix in self.matrices)
        return touched * size, tokens * self.top_k * elements / self.count

    def load(self, context: Context) -> None:
        self.weights = [self._load_weight(context, index) for index in range(2)]
        self._biases = [self._load_bias(context, index) for index in range(2) if self.has_bias]
        self._options = experts_options(self._spec, self._biases)

    def _load_weight(self, context: Context, index: int) -> Weight:
        weight = context.read_matrix(self.matrices[index], self.local.width, self.group)
        site = self.fusion if self.fusion.fused else self._grouped[index]
        weight = site.place(weight, context.platform.device)
        quantizer = self._quantizers[index]
        if quantizer and quantizer.scheme.scale == "static":  # one scale for all ranks' experts
            scale = torch.tensor([weight.input_scale])
            if self._spec.partial and not context.platform.absent:
                scale = context.widest(self.group, scale)
            quantizer.scale = scale.item()
            weight = replace(weight, input_scale=quantizer.scale)
        return weight

    def _load_bias(self, context: Context, index: int) -> Tensor:
        matrix = self.matrices[index]
        # Ranks that each hold a slice of an expert sum their outputs, so only one adds its bias.
        added_elsewhere = index == 1 and self.group.rank and not self._spec.partial
        if added_elsewhere or context.platform.absent:
            bias = torch.zeros(matrix.outputs)
        else:
            bias = torch.cat([part.read_bias(context.checkpoint) for part, _ in matrix.parts])
        dtype = getattr(torch, context.dtype)
        return bias.view(self.local.width, -1).to(context.platform.device, dtype)

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        shared, complete = self._run_shared(x)
        if self._exchange:
            out = self._exchange(x, *routing, partial(self._mix, shared=None))
        elif not self._all_reduce:
            return self._mix(x, *routing, shared)
        elif complete:
            out = self._all_reduce(self._mix(x, *routing, None))
        else:  # one all-reduce serves the routed and the shared experts
            return self._all_reduce(self._mix(x, *routing, shared))
        return out if shared is None else out + shared

    def _run_shared(self, x: Tensor) -> tuple[Tensor | None, bool]:
        """Return the shared expert's output, and whether it is already summed over ranks."""
        mlp, gate, _ = self.siblings
        if mlp is None:
            return None, False
        if _has_partial(mlp):
            out, complete = mlp.partial(x), False
        else:
            out, complete = mlp(x), mlp.down_proj.sums
        return self._scale_shared.run(out, gate(x), "sigmoid") if gate else out, complete

    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
        """Return this rank's part of the weighted sum of experts, plus `shared`."""
        if not self.weight_inputs:
            return self._run_experts(x, ids, weights, shared)
        for own_ids, weight in zip(ids.split(1, dim=1), weights.split(1, dim=1), strict=True):
            scaled = self._scale_input.run(x, weight.to(x.dtype), "identity")
            shared = self._run_experts(
                scaled, own_ids.contiguous(), torch.ones_like(weight), shared
            )
        assert shared is not None
        return shared

    def _run_experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, shared: Tensor | None
    ) -> Tensor:
        local = self.local
        if self._spec.partial:
            localize = self._localize.run if self._localize.fused else ops.local_experts
            ids, weights = localize(ids, weights, local.start, local.stop, local.width)
        if self.fusion.fused:
            inputs = (x, self.input_quantizer(x) if self.input_quantizer else None, *self.weights)
            adapt = {"adapt": partial(self._adapt, ids)} if self._lora else {}
            return self.fusion.run(
                *inputs, ids, weights, shared, self.kind, **self._options, **adapt
            )
        copies, offsets, places = self._dispatch.run(x, ids, local.width)
        swiglu = {"swiglu": self.swiglu} if self.swiglu else {}
        inner = self._project(0, copies, offsets)
        self._adapt(ids, 0, copies, inner, places)
        inner = self._activation.run(inner, self.kind, self.gated, **swiglu)
        outputs = self._project(1, inner, offsets)
        self._adapt(ids, 1, inner, outputs, places)
        return self._combine.run(outputs, places, weights, shared)

    def _adapt(
        self, ids: Tensor, index: int, x: Tensor, out: Tensor, places: Tensor | None
    ) -> None:
        if self._lora:
            self._lora[index](out, x, ids, places)

    def _project(self, index: int, x: Tensor, offsets: Tensor) -> Tensor:
        quantizer = self._quantizers[index]
        bias = {"bias": self._biases[index]} if self.has_bias else {}
        rows = quantizer(x) if quantizer else x
        return self._grouped[index].run(rows, self.weights[index], offsets, **bias)
