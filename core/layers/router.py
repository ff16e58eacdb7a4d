"""The layers that weight a mixture's experts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from core import ops
from core.errors import StartupError
from core.layers.layer import Context
from core.layers.linear import Linear
from core.weights import Packing, Part
from core.weights.formats import Role

Routing = tuple[Tensor, Tensor]
"""Each token's experts, and their weights."""


class Router(Linear):
    """The projection that chooses each token's experts. Its result is fp32, and it is never
    quantised at load."""

    role: Role = "router"

    def __init__(
        self, hidden: int, experts: int, top_k: int, *, linear_bias: bool = False, **rule: Any
    ) -> None:
        """`rule` holds further fields of `ops.RouteSpec`. Its `bias` is the tensor
        `e_score_correction_bias`, while `linear_bias` is the projection's ordinary one.

        A softmax over only the top k is the same as `norm=1`.
        """
        super().__init__(hidden, experts, bias=linear_bias)
        self.rule = spec = ops.RouteSpec("float32", experts, top_k, **rule)
        self._shared_gate: Sequence[Part] = ()
        group_size, uneven = divmod(experts, spec.groups)
        limited = spec.top_groups < spec.groups
        if (
            uneven
            or top_k > group_size * min(spec.top_groups, spec.groups)
            or (limited and group_size < spec.group_best)
        ):
            raise StartupError(f"The config asks for a routing that cannot be done: {spec}.")

    def dtype(self, context: Context) -> str:
        return "float32"

    def choose_shared(self, count: int, gate: Sequence[Part]) -> None:
        """Have every token also choose `count` shared experts, weighted by any `gate`'s sigmoid."""
        self.rule = structs.replace(self.rule, shared=count, shared_gate=bool(gate))
        self._shared_gate = gate

    def locate(self, context: Context, name: str) -> list[Part]:
        return [*super().locate(context, name), *self._shared_gate]

    def plan(self, context: Context, name: str) -> None:
        super().plan(context, name)
        self._fusion, narrow = None, Packing(context.dtype)
        stored = {packing for matrix in self.matrices for _, packing in matrix.parts}
        ours = type(self).forward in (Router.forward, HashRouter.forward)  # others expect fp32
        if ours and context.dtype != "float32" and stored == {narrow}:
            shape = (self.matrices[0].outputs, self.inputs)
            spec = ops.LinearSpec(context.dtype, *shape, narrow, self.has_bias)
            self._fusion = context.site(ops.linear_fp32, spec)
        self.route = context.site(ops.route, self.rule)
        self.bias_name = f"{name}.e_score_correction_bias"
        if self.rule.bias:
            context.checkpoint.expect(self.bias_name, (self.rule.experts,))

    def load(self, context: Context) -> None:
        self._narrow = None
        if self._fusion and self._fusion.fused:  # it multiplies the weight as it is stored
            self.matrices = [replace(self.matrices[0], packing=Packing(context.dtype))]
            self.sites, self._narrow = [self._fusion], getattr(torch, context.dtype)
        super().load(context)
        self.bias = None
        if self.rule.bias:
            self.bias = context.read_tensor(self.bias_name, (self.rule.experts,), torch.float32)

    def forward(self, x: Tensor) -> Routing:  # type: ignore[override]
        return self.route.run(self._logits(x), self.bias, self.rule)

    def _logits(self, x: Tensor) -> Tensor:
        if self._narrow in (None, x.dtype):
            return super().forward(x if self._narrow else x.float())
        logits = ops.linear_fp32(x, *self.pieces[0][1:3])  # rounding x might change a choice
        return self._lora(logits, x) if self._lora else logits


class HashRouter(Router):
    """A router that looks up each token's experts by its id, in the tensor `tid2eid`
    [vocabulary, top_k]. The projection only weights them."""

    def __init__(self, hidden: int, experts: int, top_k: int, vocabulary: int, **rule: Any) -> None:
        super().__init__(hidden, experts, top_k, hashed=True, **rule)
        self._shape = (vocabulary, top_k)

    def plan(self, context: Context, name: str) -> None:
        super().plan(context, name)
        self._table_name = f"{name}.tid2eid"
        context.checkpoint.expect(self._table_name, self._shape)

    def load(self, context: Context) -> None:
        super().load(context)
        experts = self.rule.experts
        if context.checkpoint.synthetic:
            table = torch.arange(math.prod(self._shape)).view(self._shape) % experts
        else:
            table = context.checkpoint.read(self._table_name)
        if table.is_floating_point() or table.min() < 0 or table.max() >= experts:
            raise StartupError(
                f"{self._table_name} should hold integers from 0 to {experts - 1}, which name "
                "experts, and does not. Use the original checkpoint with its own config.json."
            )
        self._table = table.to(context.platform.device, torch.int32)

    def forward(self, x: Tensor, token_ids: Tensor) -> Routing:  # type: ignore[override]
        logits = self._logits(x)
        return self.route.run(logits, None, self.rule, table=self._table, token_ids=token_ids)


class SharedExpertGate(Linear):
    """The projection to one logit a token, whose sigmoid scales a shared expert. It is never
    quantised at load."""

    role: Role = "router"

    def __init__(self, hidden: int) -> None:
        super().__init__(hidden, 1)
