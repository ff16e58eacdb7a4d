"""Recurrent layers: the gated delta net and Mamba-2, under the names that their checkpoints use.

Both project a token, pass some of the result through a short convolution, update a state, and
project the gated and normalised output back. Their heads come in groups that share keys, and each
rank holds whole groups. A *section* is one of the tensors that lie side by side in a projection's
output, such as all the queries, and is described by its width in one group.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from core.attention import Batch, CacheSpec, recurrent
from core.errors import StartupError
from core.ipc import heartbeat
from core.layers.caching import CachingLayer
from core.layers.layer import Context, Layer
from core.layers.linear import Linear, OutputLinear
from core.parallel.shares import Share, whole


def _own_groups(context: Context, groups: int) -> Share:
    if groups < context.group.size:
        raise StartupError(
            f"The recurrent layers have {groups} groups of heads, which -tp {context.group.size} "
            f"cannot share. Use at most -tp {groups}, with -pp for more devices."
        )
    return context.split_heads(groups, groups)[0]


def _own_rows(context: Context, groups: int, sections: Sequence[int]) -> list[Share]:
    """This rank's rows of a tensor that holds the sections one after another."""
    if context.group.size == 1:
        return [whole(groups * sum(sections))]
    own, starts = _own_groups(context, groups), accumulate(sections, initial=0)
    return [own * width + groups * start for width, start in zip(sections, starts, strict=False)]


def _read_rows(context: Context, name: str, shape: tuple[int, ...], rows: list[Share]) -> Tensor:
    return torch.cat([context.read_tensor(name, shape, torch.float32, each) for each in rows])


class _SectionLinear(Linear):
    """A fusion of projections whose outputs are sections, each cut among ranks by groups."""

    def __init__(
        self, inputs: int, groups: int, modules: Mapping[str, Sequence[int]], bias: bool = False
    ) -> None:
        outputs = {name: groups * sum(sections) for name, sections in modules.items()}
        super().__init__(inputs, outputs, bias=bias)
        self.groups, self.sections = groups, list(modules.values())

    def rows(self, context: Context, index: int, outputs: int) -> list[Share]:
        return _own_rows(context, self.groups, self.sections[index])


class _StateLayer(CachingLayer):
    """A layer whose cache is one state for each request. It is never quantised."""

    def plan_state(self, dtype: str, rows: int, width: int) -> CacheSpec:
        self._scales = {"state": 1.0}
        return CacheSpec((("state", rows, width),), dtype, page_size=1, per_request=True)


class _CausalConv(_StateLayer):
    """A depthwise convolution over tokens, followed by SiLU."""

    def __init__(self, groups: int, sections: Sequence[int], kernel_size: int, bias: bool) -> None:
        super().__init__()
        self.groups, self.sections, self.has_bias = groups, sections, bias
        self.shape = (groups * sum(sections), 1, kernel_size)

    def plan(self, context: Context, name: str) -> None:
        self.name, self.own_rows = name, _own_rows(context, self.groups, self.sections)
        context.checkpoint.expect(f"{name}.weight", self.shape)
        if self.has_bias:
            context.checkpoint.expect(f"{name}.bias", self.shape[:1])
        channels, kernel_size = sum(each.width for each in self.own_rows), self.shape[2]
        self.cache_shares = tuple(self.own_rows)
        state = self.plan_state(context.dtype, kernel_size - 1, channels)
        spec = recurrent.ConvSpec(context.dtype, channels, kernel_size, self.has_bias, state)
        self.site = context.site(recurrent.causal_conv, spec)

    def load(self, context: Context) -> None:
        weight = _read_rows(context, f"{self.name}.weight", self.shape, self.own_rows)
        self.weight, self.bias = weight[:, 0].T.contiguous(), None
        if self.has_bias:
            self.bias = _read_rows(context, f"{self.name}.bias", self.shape[:1], self.own_rows)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.site.run(batch, self.cache, x, self.weight, self.bias)


class _GatedNorm(Layer):
    """An RMS norm over runs of `width` values, of which each group of heads has `runs`.

    With `shared`, the checkpoint has one weight [width] for all runs.
    """

    def __init__(
        self, groups: int, runs: int, width: int, eps: float, *, shared: bool, gate_first: bool
    ) -> None:
        super().__init__()
        self.groups, self.runs, self.width, self.eps = groups, runs, width, eps
        self.shared, self.gate_first = shared, gate_first
        self.shape = (width if shared else groups * runs * width,)

    def plan(self, context: Context, name: str) -> None:
        self.name, self.own = f"{name}.weight", _own_groups(context, self.groups) * self.runs
        context.checkpoint.expect(self.name, self.shape)
        spec = recurrent.GatedNormSpec(context.dtype, self.own.width, self.width, self.gate_first)
        self.site = context.site(recurrent.gated_rms_norm, spec)

    def load(self, context: Context) -> None:
        rows = [whole(self.width)] * self.own.width if self.shared else [self.own * self.width]
        self.weight = _read_rows(context, self.name, self.shape, rows)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.site.run(x.flatten(1), gate, self.weight, self.eps, self.site.spec)


class _Recurrence(_StateLayer):
    """What the gated delta net and Mamba-2 share: `heads` in `groups`, each with a state
    [key_dim, value_dim] and a learnt rate of decay."""

    _head_parameters: tuple[str, ...] = ("A_log", "dt_bias")

    def __init__(self, groups: int, heads: int, key_dim: int, value_dim: int) -> None:
        super().__init__()
        if heads % groups:
            raise StartupError(f"{heads} recurrent heads cannot form {groups} equal groups.")
        self._groups, self._heads, self._dims = groups, heads, (key_dim, value_dim)

    def _plan_heads(self, context: Context, name: str) -> tuple[int, int, CacheSpec]:
        """Returns this rank's number of groups and of heads, and its state."""
        groups = _own_groups(context, self._groups)
        self._own_heads = heads = groups * (self._heads // self._groups)
        self._names = [f"{name}.{each}" for each in self._head_parameters]
        for each in self._names:
            context.checkpoint.expect(each, (self._heads,))
        self.cache_shares = (heads,)
        key_dim, value_dim = self._dims
        state = self.plan_state("float32", heads.width, key_dim * value_dim)
        return groups.width, heads.width, state

    def load(self, context: Context) -> None:
        log_rate, *others = (
            _read_rows(context, name, (self._heads,), [self._own_heads]) for name in self._names
        )
        self._per_head = (-log_rate.exp(), *others)


class GatedDeltaNet(_Recurrence):
    """Linear attention by the gated delta rule, with its projections, convolution and norm.

    A checkpoint has `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`. If `grouped`, it has
    `in_proj_qkvz` and `in_proj_ba` instead, whose rows are ordered by key head.
    """

    ends_with = "out_proj"

    def __init__(
        self,
        hidden: int,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        kernel_size: int,
        eps: float,
        grouped: bool = False,
    ) -> None:
        super().__init__(key_heads, value_heads, key_dim, value_dim)
        heads = value_heads // key_heads
        qkv, z = [key_dim, key_dim, heads * value_dim], heads * value_dim
        modules = {"in_proj_qkv": qkv, "in_proj_z": [z], "in_proj_b": [heads], "in_proj_a": [heads]}
        if grouped:
            modules = {"in_proj_qkvz": [sum(qkv) + z], "in_proj_ba": [2 * heads]}
        self._grouped, self._sections = grouped, [*qkv, z, heads, heads]
        self.in_proj = _SectionLinear(hidden, key_heads, modules)
        self.conv1d = _CausalConv(key_heads, qkv, kernel_size, bias=False)
        self.norm = _GatedNorm(key_heads, heads, value_dim, eps, shared=True, gate_first=False)
        self.out_proj = OutputLinear(value_heads, key_heads, value_dim, hidden)

    def plan(self, context: Context, name: str) -> None:
        groups, heads, state = self._plan_heads(context, name)
        spec = recurrent.DeltaRuleSpec(context.dtype, groups, heads, *self._dims, state)
        self.site = context.site(recurrent.gated_delta_rule, spec)
        self._own_groups, self._widths = groups, [groups * each for each in self._sections]

    def load(self, context: Context) -> None:
        super().load(context)
        if self._grouped:  # the columns of the projection's output, section after section
            modules = (self._sections[:4], self._sections[4:])
            columns = torch.arange(sum(self._widths)).split(
                [sum(self._widths[:4]), sum(self._widths[4:])]
            )
            order = [
                section.flatten()
                for own, sections in zip(columns, modules, strict=True)
                for section in own.view(self._own_groups, -1).split(sections, dim=1)
            ]
            self._order = torch.cat(order).to(context.platform.device)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        heartbeat.tick()
        projected, widths, (key_dim, value_dim) = self.in_proj(x), self._widths, self._dims
        if self._grouped:
            projected = projected.index_select(1, self._order)
        qkv, z, b, a = projected.split_with_sizes([sum(widths[:3]), *widths[3:]], dim=1)
        q, k, v = self.conv1d(qkv, batch).split_with_sizes(widths[:3], dim=1)
        q, k, v = (
            q.unflatten(1, (-1, key_dim)),
            k.unflatten(1, (-1, key_dim)),
            v.unflatten(1, (-1, value_dim)),
        )
        out = self.site.run(batch, self.cache, q, k, v, a, b, *self._per_head)
        return self.out_proj(self.norm(out, z))


class Mamba2(_Recurrence):
    """A Mamba-2 mixer, with its projections, convolution and norm. Step sizes are not clamped."""

    ends_with = "out_proj"

    _head_parameters = ("A_log", "dt_bias", "D")

    def __init__(
        self,
        hidden: int,
        groups: int,
        heads: int,
        state_dim: int,
        head_dim: int,
        *,
        kernel_size: int,
        eps: float,
        bias: bool = False,
        conv_bias: bool = True,
    ) -> None:
        super().__init__(groups, heads, state_dim, head_dim)
        width = heads // groups * head_dim
        self._sections = [width, width, state_dim, state_dim, heads // groups]  # gate, x, B, C, dt
        self.in_proj = _SectionLinear(hidden, groups, {"in_proj": self._sections}, bias)
        self.conv1d = _CausalConv(groups, self._sections[1:4], kernel_size, conv_bias)
        self.norm = _GatedNorm(groups, 1, width, eps, shared=False, gate_first=True)
        self.out_proj = OutputLinear(heads, groups, head_dim, hidden, bias=bias)

    def plan(self, context: Context, name: str) -> None:
        groups, heads, state = self._plan_heads(context, name)
        spec = recurrent.ScanSpec(context.dtype, groups, heads, *self._dims, state)
        self.site = context.site(recurrent.ssm_scan, spec)
        self._widths = [groups * each for each in self._sections]

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        heartbeat.tick()
        widths, (state_dim, head_dim) = self._widths, self._dims
        gate, mixed, dt = self.in_proj(x).split_with_sizes(
            [widths[0], sum(widths[1:4]), widths[4]], dim=1
        )
        x, b, c = self.conv1d(mixed, batch).split_with_sizes(widths[1:4], dim=1)
        b, c = b.unflatten(1, (-1, state_dim)), c.unflatten(1, (-1, state_dim))
        out = self.site.run(
            batch, self.cache, x.unflatten(1, (-1, head_dim)), b, c, dt, *self._per_head
        )
        return self.out_proj(self.norm(out, gate))
