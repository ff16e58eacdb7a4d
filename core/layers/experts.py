"""A mixture of experts: a router, and the experts it chooses among."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from core import ops
from core.errors import StartupError
from core.layers.decoder import GatedMLP
from core.layers.layer import Context, Layer
from core.layers.linear import Linear
from core.layers.rounding import Rounding
from core.layers.rowwise import activation_kind
from core.parallel.shares import Share, split, whole
from core.weights import Part
from core.weights.formats import Role
from core.weights.matrix import Matrix

Routing = tuple[Tensor, Tensor]
"""Each token's experts, and their weights."""


class Router(Linear):
    """Scores experts in fp32, and is never quantised at load."""

    role: Role = "router"

    def __init__(self, hidden: int, experts: int, top_k: int, **rule: Any) -> None:
        """`rule` holds further fields of `ops.RouteSpec`. A bias is `e_score_correction_bias`."""
        super().__init__(hidden, experts)
        self.rule = spec = ops.RouteSpec("float32", experts, top_k, **rule)
        size, uneven = divmod(experts, spec.groups)
        limited = spec.top_groups < spec.groups
        if (
            uneven
            or top_k > size * min(spec.top_groups, spec.groups)
            or (limited and size < spec.group_best)
        ):
            raise StartupError(f"The config asks for a routing that cannot be done: {spec}.")

    def dtype(self, context: Context) -> str:
        return "float32"

    def plan(self, context: Context, name: str) -> None:
        super().plan(context, name)
        self.route = context.site(ops.route, self.rule)
        self.bias_name = f"{name}.e_score_correction_bias"
        if self.rule.bias:
            context.checkpoint.expect(self.bias_name, (self.rule.experts,))

    def load(self, context: Context) -> None:
        super().load(context)
        self.bias = None
        if self.rule.bias:
            self.bias = context.read_tensor(self.bias_name, (self.rule.experts,), torch.float32)

    def forward(self, x: Tensor) -> Routing:  # type: ignore[override]
        return self.route.run(super().forward(x.float()), self.bias, self.rule)


class Experts(Layer):
    """Gated MLPs, of which each token meets `top_k`."""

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
        shared: GatedMLP | None = None,
    ) -> None:
        """`parts` names an expert's gate, up and down projections, as in `experts.7.gate_proj`.
        If `joined`, each is instead one tensor [count * width, hidden] for all experts.

        `shared` is a sibling that every token meets. It is run here, and added as it is.
        """
        super().__init__()
        self.hidden, self.width, self.count, self.top_k = hidden, width, count, top_k
        self.parts, self.joined, self.kind = parts, joined, activation_kind(activation)
        self.shared = [shared]  # a list, so that it is not taken for a child
        if shared:
            shared.down_proj.sums = False  # one sum over ranks serves both

    def plan(self, context: Context, name: str) -> None:
        dtype, self.group = context.dtype, context.groups.experts
        self.own, inner = whole(self.count), split(self.width, context.format.granule, self.group)
        if context.platform.settings.enable_expert_parallel:
            self.own, inner = split(self.count, 1, self.group), whole(self.width)
        held = self.own.width
        gate_up = Part("", self.width, self.hidden, row_share=inner)
        down = Part("", self.hidden, self.width, transposed=self.joined, column_share=inner)
        self.matrices = [
            self._stack(context, name, [0, 1], gate_up),
            self._stack(context, name, [2], down),
        ]
        packings = (self.matrices[0].packing, self.matrices[1].packing)
        spec = ops.ExpertsSpec(
            dtype,
            self.hidden,
            inner.width,
            held,
            self.top_k,
            self.kind,
            *packings,
            held < self.count,
        )
        self.fusion = context.site(ops.experts, spec)
        self.roundings = [Rounding.of(matrix, context) for matrix in self.matrices]
        self.rounding = self.roundings[0]
        self.sum = context.collective(ops.all_reduce, self.hidden, self.group)
        self.lanes = context.groups.attention
        self.gather = context.collective(ops.all_gather, self.hidden, self.lanes)

        site = partial(context.site, unless=self.fusion)
        mixture = ops.MixtureSpec(dtype, self.hidden, held, self.top_k)
        self.dispatch, self.combine = site(ops.dispatch, mixture), site(ops.combine, mixture)
        self.act = site(ops.activation, ops.ActivationSpec(dtype, self.kind, inner.width, True))
        self.sites = [
            site(
                ops.grouped_linear,
                ops.LinearSpec(dtype, m.outputs // held, m.inputs, m.packing, False),
            )
            for m in self.matrices
        ]

    def locate(self, name: str, expert: int, projection: int, like: Part) -> Part:
        """Where the checkpoint has an expert's gate (0), up (1) or down (2) projection."""
        each = self.parts[projection]
        slab = (f"{name}.{each}", expert, self.count) if self.joined else None
        return replace(like, module=f"{name}.{expert}.{each}", slab=slab)

    def _stack(self, context: Context, name: str, projections: list[int], like: Part) -> Matrix:
        parts = []
        for slot in range(self.own.start, self.own.start + self.own.width):
            expert = min(slot, self.count - 1)  # a slot past the last expert is all padding
            rows = like.row_share if slot < self.own.stop else Share(0, 0, like.outputs)
            share = replace(like, row_share=rows)
            parts += [self.locate(name, expert, each, share) for each in projections]
        matrix, *others = context.plan_matrices(parts)
        if others:
            raise StartupError(
                f"{others[0].parts[0][0].module} is {others[0].packing}, but {parts[0].module} "
                f"is {matrix.packing}. The experts of a layer must share one format."
            )
        return matrix

    def nbytes(self, context: Context) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def work(self, tokens: int) -> tuple[float, float]:
        touched = 1 - (1 - self.top_k / self.count) ** tokens  # if routing is uniform
        size = sum(matrix.nbytes for matrix in self.matrices)
        elements = sum(matrix.outputs * matrix.inputs for matrix in self.matrices)
        return touched * size, tokens * self.top_k * elements / self.count

    def load(self, context: Context) -> None:
        sites = [self.fusion] * 2 if self.fusion.fused else self.sites
        self.weights = [
            site.place(
                context.read_matrix(matrix, self.own.width, self.group), context.platform.device
            )
            for site, matrix in zip(sites, self.matrices, strict=True)
        ]
        for index, rounding in enumerate(self.roundings):
            if rounding and rounding.scheme.scale == "static":  # one scale, over every rank's
                own = torch.tensor([self.weights[index].input_scale])
                spread = self.own.width < self.count and not context.platform.absent
                rounding.scale = (context.widest(self.group, own) if spread else own).item()
                self.weights[index] = replace(self.weights[index], input_scale=rounding.scale)

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        shared = self.shared[0](x) if self.shared[0] else None
        if not (self.gather and self.sum):
            out = self._mix(x, *routing, shared)
            return self.sum(out) if self.sum else out
        # Every lane's tokens visit every rank's experts. The weights ride with the ids, as bits.
        choices = torch.cat([routing[0], routing[1].view(torch.int32)], dim=1)
        ids, weights = (
            each.contiguous() for each in self.gather(choices).flatten(0, 1).chunk(2, 1)
        )
        out = self.sum(
            self._mix(self.gather(x).flatten(0, 1), ids, weights.view(torch.float32), None)
        )
        own = out.chunk(self.lanes.size)[self.lanes.rank]
        return own if shared is None else own + shared

    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
        if (held := self.own.width) < self.count:
            here = (ids >= self.own.start) & (ids < self.own.stop)
            ids, weights = (ids - self.own.start).masked_fill(~here, held), weights * here
        if self.fusion.fused:
            rounded = self.rounding(x) if self.rounding else None
            return self.fusion.run(x, rounded, *self.weights, ids, weights, shared, self.kind)
        copies, offsets, places = self.dispatch.run(x, ids, held)
        inner = self.act.run(self._project(0, copies, offsets), self.kind, True)
        return self.combine.run(self._project(1, inner, offsets), places, weights, shared)

    def _project(self, which: int, x: Tensor, offsets: Tensor) -> Tensor:
        rounding = self.roundings[which]
        return self.sites[which].run(rounding(x) if rounding else x, self.weights[which], offsets)
