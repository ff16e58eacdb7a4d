"""Makes a mixture's shared expert one more of its routed experts, which every token chooses.

That saves the shared expert's own launches, which on a GPU take longer than its arithmetic.
"""

import math
from contextlib import suppress
from dataclasses import replace

from torch import nn

from core.errors import StartupError
from core.layers.experts import Experts
from core.layers.layer import Context
from core.layers.linear import ColumnLinear, RowLinear
from core.layers.mlp import MLP, GatedMLP
from core.weights import Part


def join_shared_experts(model: nn.Module, context: Context) -> None:
    """Join every shared expert that can be. It must run before the layers are planned.

    Under expert parallelism or DP attention none can: a shared expert is then sharded differently
    from the routed ones. A `route` kernel that the user chose may not know shared experts.
    A LoRA adapter often has updates for the shared expert alone.
    """
    settings = context.platform.settings
    apart = settings.enable_expert_parallel or context.groups.attention.size > 1
    apart |= settings.enable_lora
    if not context.platform.joins_shared_experts or apart or "route" in settings.kernel:
        return
    names = {module: name for name, module in model.named_modules()}
    for experts in [module for module in names if isinstance(module, Experts)]:
        with suppress(StartupError):  # a missing tensor, which planning will report
            for absorbed in _join(experts, names, context):
                model.set_submodule(names[absorbed], nn.Identity())


def _join(experts: Experts, names: dict[nn.Module, str], context: Context) -> list[nn.Module]:
    """Return the modules whose work the experts and their router have taken over."""
    mlp, gate, router = experts.siblings
    if not (router and mlp) or type(mlp) is not (GatedMLP if experts.gated else MLP):
        return []
    up = mlp.gate_up_proj if isinstance(mlp, GatedMLP) else mlp.up_proj
    down, act = mlp.down_proj, mlp.act
    count, rest = divmod(act.width, experts.width)
    if (
        rest
        or (type(up), type(down)) != (ColumnLinear, RowLinear)
        or (act.kind, act.swiglu) != (experts.kind, experts.swiglu)
        or any(layer.has_bias for layer in (up, down, experts))
        or experts.weight_inputs
    ):
        return []

    parts = [*up.locate(context, names[up]), *down.locate(context, names[down])]
    shared = dict(zip(range(3 - len(parts), 3), parts, strict=True))
    for projection, part in shared.items():
        sizes = (experts.width, experts.hidden)
        outputs, inputs = sizes[::-1] if part is parts[-1] else sizes
        routed = experts.locate(names[experts], 0, projection, Part("", outputs, inputs))
        if not _stackable(context, routed, part, experts.width if count > 1 else 0):
            return []
    gate_parts = gate.locate(context, names[gate]) if gate else []
    if gate:
        logits = (*router.locate(context, names[router]), *gate_parts)
        if router.has_bias or any(context.format.plan(part).scale for part in logits):
            return []
    router.choose_shared(count, gate_parts)
    experts.hold_shared(count, shared)
    return [mlp, gate] if gate else [mlp]


def _stackable(context: Context, routed: Part, shared: Part, cut: int) -> bool:
    """Whether the two can lie in one stack, if the shared one is cut at multiples of `cut`."""
    whole = replace(shared, row_share=None, column_share=None)
    ours, theirs = context.format.plan(routed), context.format.plan(whole)
    if not (ours.scale or theirs.scale):
        return True
    static = ours.activations and ours.activations.scale == "static"  # one scale for the stack
    unit = math.lcm(8, *filter(None, (*ours.block, ours.outer_group)))
    return ours == theirs and not (static or ours.permuted or cut % unit)
