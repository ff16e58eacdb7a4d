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
        dtype, inner = context.dtype, context.split(self.width)
        *first, last = self.parts
        gate_up = Part("", self.width, self.hidden, row_share=inner)
        down = Part("", self.hidden, self.width, transposed=self.joined, column_share=inner)
        self.matrices = [
            self._stack(context, name, first, gate_up),
            self._stack(context, name, [last], down),
        ]
        packings = (self.matrices[0].packing, self.matrices[1].packing)
        spec = ops.ExpertsSpec(
            dtype, self.hidden, inner.width, self.count, self.top_k, self.kind, *packings
        )
        self.fusion = context.site(ops.experts, spec)
        self.roundings = [Rounding.of(matrix, context) for matrix in self.matrices]
        self.rounding = self.roundings[0]
        self.sum = context.collective(ops.all_reduce, self.hidden)

        site = partial(context.site, unless=self.fusion)
        mixture = ops.MixtureSpec(dtype, self.hidden, self.count, self.top_k)
        self.dispatch, self.combine = site(ops.dispatch, mixture), site(ops.combine, mixture)
        self.act = site(ops.activation, ops.ActivationSpec(dtype, self.kind, inner.width, True))
        self.sites = [
            site(
                ops.grouped_linear,
                ops.LinearSpec(dtype, m.outputs // self.count, m.inputs, m.packing, False),
            )
            for m in self.matrices
        ]

    def _stack(self, context: Context, name: str, names: list[str], like: Part) -> Matrix:
        parts = [
            replace(
                like,
                module=f"{name}.{expert}.{each}",
                slab=(f"{name}.{each}", expert, self.count) if self.joined else None,
            )
            for expert in range(self.count)
            for each in names
        ]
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
            site.place(context.read_matrix(matrix, self.count), context.platform.device)
            for site, matrix in zip(sites, self.matrices, strict=True)
        ]
        for rounding, weight in zip(self.roundings, self.weights, strict=True):
            if rounding:
                rounding.scale = weight.input_scale

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        ids, weights = routing
        shared = self.shared[0](x) if self.shared[0] else None
        if self.fusion.fused:
            rounded = self.rounding(x) if self.rounding else None
            out = self.fusion.run(x, rounded, *self.weights, ids, weights, shared, self.kind)
        else:
            copies, offsets, places = self.dispatch.run(x, ids, self.count)
            inner = self.act.run(self._project(0, copies, offsets), self.kind, True)
            out = self.combine.run(self._project(1, inner, offsets), places, weights, shared)
        return self.sum(out) if self.sum else out

    def _project(self, which: int, x: Tensor, offsets: Tensor) -> Tensor:
        rounding = self.roundings[which]
        return self.sites[which].run(rounding(x) if rounding else x, self.weights[which], offsets)
