"""A mixture of experts: a router, and the experts it chooses among."""

from typing import Any

import torch
from torch import Tensor

from core import ops
from core.errors import StartupError
from core.layers.layer import Context, Layer
from core.layers.linear import Linear
from core.layers.rowwise import Activation
from core.weights import Part
from core.weights.formats import Role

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
    ) -> None:
        """`parts` names an expert's gate, up and down projections, as in `experts.7.gate_proj`.
        If `joined`, each is instead one tensor [count * width, hidden] for all experts."""
        super().__init__()
        self.hidden, self.width, self.count, self.top_k = hidden, width, count, top_k
        self.parts, self.joined = parts, joined
        self.act = Activation(activation, width, gated=True)

    def plan(self, context: Context, name: str) -> None:
        *first, last = self.parts
        shapes = [(first, self.width, self.hidden), ([last], self.hidden, self.width)]
        self.matrices, self.sites = [], []
        for names, outputs, inputs in shapes:
            parts = [
                Part(
                    f"{name}.{expert}.{each}",
                    outputs,
                    inputs,
                    transposed=self.joined and each == last,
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
            spec = ops.LinearSpec(
                context.dtype, len(names) * outputs, inputs, matrix.packing, False
            )
            self.matrices.append(matrix)
            self.sites.append(context.site(ops.grouped_linear, spec))
        mixture = ops.MixtureSpec(context.dtype, self.hidden, self.count, self.top_k)
        self.dispatch = context.site(ops.dispatch, mixture)
        self.combine = context.site(ops.combine, mixture)

    def nbytes(self, context: Context) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def work(self, tokens: int) -> tuple[float, float]:
        touched = 1 - (1 - self.top_k / self.count) ** tokens  # if routing is uniform
        size = sum(matrix.nbytes for matrix in self.matrices)
        return touched * size, tokens * self.top_k * 3 * self.hidden * self.width

    def load(self, context: Context) -> None:
        self.gate_up, self.down = (
            site.place(matrix.load(context.format, self.count), context.platform.device)
            for site, matrix in zip(self.sites, self.matrices, strict=True)
        )

    def forward(self, x: Tensor, routing: Routing, shared: Tensor | None = None) -> Tensor:
        """`shared`, the output of any experts that every token meets, is added as it is."""
        ids, weights = routing
        copies, offsets, places = self.dispatch.run(x, ids, self.count)
        inner = self.act(self.sites[0].run(copies, self.gate_up, offsets))
        return self.combine.run(
            self.sites[1].run(inner, self.down, offsets), places, weights, shared
        )
