"""A mixture of experts in four ops: route, dispatch, multiply by group, and combine. The last
three also come fused."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from core.ops.linear import LinearSpec, dequantized, multiply, trial_input
from core.ops.op import Samples, Spec, op
from core.ops.quantize import quantize
from core.ops.rowwise import Swiglu, activation
from core.weights import Packing, Quantized, Weight


class RouteSpec(Spec, frozen=True):
    """The spec of `route`, which is also its rule for choosing and weighting experts."""

    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    bias: bool = False
    """Whether a bias joins the scores in choosing experts. It never enters their weights."""
    groups: int = 1
    top_groups: int = 1
    group_best: int = 1
    """Experts come only from the `top_groups` best groups. A group's score is the sum of its
    `group_best` best scores."""
    norm: float = 0
    """Weights are divided by this p-norm of theirs, unless it is 0."""
    scale: float = 1
    """Weights are multiplied by this, after any division by their norm."""
    hashed: bool = False
    """Whether a token's id decides its experts, so that the scores give only their weights. The
    call then has the keywords `table` and `token_ids`."""
    shared: int = 0
    """How many shared experts every token chooses after its `top_k`, with a weight of 1. Their ids
    follow those of the `experts`."""
    shared_gate: bool = False
    """Whether there is one more logit, whose sigmoid is the shared experts' weight."""


class MixtureSpec(Spec, frozen=True):
    """The spec of `dispatch` and `combine`."""

    width: int
    experts: int
    top_k: int


class ExpertsSpec(Spec, frozen=True):
    """The spec of `experts`. `width` is the hidden size, and `inner` an expert's intermediate size.
    `inner` and `experts` count only what this rank holds."""

    width: int
    inner: int
    experts: int
    top_k: int
    kind: str
    gate_up: Packing
    down: Packing
    partial: bool = False
    """Whether other ranks hold some of the experts."""
    gated: bool = True
    """If False, `gate_up` is only an up projection, and the call has `gated=False`."""
    bias: bool = False
    """Whether the call has the keyword `biases`."""
    swiglu: Swiglu | None = None
    """If set, it replaces the gated "silu", and is passed as the keyword `swiglu`."""
    lora: bool = False
    """Whether the call has the keyword `adapt`."""

    @property
    def tolerance(self) -> float:
        """A slight difference in the first multiply can change the second's quantised input."""
        if scheme := self.down.activations:
            return 0.06 if scheme.packing.bits == 8 else 0.2
        return 4 * torch.finfo(getattr(torch, self.dtype)).eps


def _try_route(route: Any, spec: RouteSpec, samples: Samples) -> Iterator[Any]:
    bias = samples.normal(spec.experts, std=0.3) if spec.bias else None
    for tokens in samples.token_counts(1, 37):
        logits, lookup = samples.normal(tokens, spec.experts + spec.shared_gate), {}
        if spec.hashed:
            table = samples.integers(spec.experts, 99, spec.top_k)
            lookup = {"table": table, "token_ids": samples.integers(len(table), tokens)}
        yield route(logits, bias, spec, **lookup)
        if spec.scoring == "sqrtsoftplus":  # both tails, where a careless softplus fails
            yield route(logits * 40 if tokens == 1 else logits - 20, None, spec, **lookup)


@op(RouteSpec, _try_route)
def route(
    logits: Tensor,
    bias: Tensor | None,
    spec: RouteSpec,
    table: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """From fp32 logits [tokens, experts], each token's int32 experts, best first, and weights.

    With an int32 `table` [vocabulary, top_k], a token's experts are its row of that.
    """
    logits, gate = logits[:, : spec.experts], logits[:, spec.experts :]
    if spec.scoring == "sqrtsoftplus":
        scores = torch.nn.functional.softplus(logits).sqrt()
    else:
        scores = logits.softmax(-1) if spec.scoring == "softmax" else logits.sigmoid()
    choice_scores = scores if bias is None else scores + bias
    if spec.top_groups < spec.groups:
        grouped = choice_scores.unflatten(-1, (spec.groups, -1))
        group_scores = grouped.topk(spec.group_best).values.sum(-1)
        rejected = group_scores.topk(spec.groups - spec.top_groups, largest=False).indices
        mask = torch.zeros_like(group_scores).scatter_(-1, rejected, -torch.inf)
        choice_scores = (grouped + mask[..., None]).flatten(-2)
    ids = choice_scores.topk(spec.top_k).indices if table is None else table[token_ids].long()
    weights = scores.gather(-1, ids)
    if spec.norm:
        weights = weights / (weights.norm(spec.norm, dim=-1, keepdim=True) + 1e-20)
    ids, weights = ids.int(), weights * spec.scale
    if not spec.shared:
        return ids, weights
    shared = torch.arange(spec.shared, dtype=ids.dtype, device=ids.device).expand(len(ids), -1)
    gains = gate.sigmoid() if spec.shared_gate else torch.ones_like(weights[:, :1])
    ids = torch.cat([ids, shared + spec.experts], 1)
    return ids, torch.cat([weights, gains.expand_as(shared)], 1)


def _try_dispatch(dispatch: Any, spec: MixtureSpec, samples: Samples) -> Iterator[Any]:
    for tokens in samples.token_counts(1, 37):
        ids = samples.integers(spec.experts + 1, tokens, spec.top_k)
        yield dispatch(samples.normal(tokens, spec.width), ids, spec.experts)


@op(MixtureSpec, _try_dispatch)
def dispatch(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Copy each token once for each of its experts, in order of expert and then of token.

    Returns the copies [tokens * top_k, width], each expert's start offset in them [experts + 1],
    and each copy's index [tokens, top_k]. Copies for the id `experts` come last.
    """
    sorted_ids, order = ids.flatten().sort(stable=True)
    bounds = torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)
    offsets = torch.searchsorted(sorted_ids, bounds, out_int32=True)
    return x[order // ids.shape[1]], offsets, order.argsort().view_as(ids).int()


def _try_grouped_linear(grouped: Any, spec: LinearSpec, samples: Samples) -> Iterator[Tensor]:
    weight = samples.weight(spec.packing, spec.outputs, spec.inputs, stack=3)
    options = {"bias": samples.normal(3, spec.outputs)} if spec.expert_bias else {}
    for offsets in ([0, 1, 1, 2], *([0, 0, rows, rows + 3] for rows in samples.token_counts(37))):
        x = trial_input(spec, samples, offsets[-1])
        yield grouped(x, weight, samples.tensor(offsets), **options)


@op(LinearSpec, _try_grouped_linear, tolerance=3e-5, heavy=True, capturable=False)
def grouped_linear(
    x: Tensor | Quantized, weight: Weight, offsets: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Multiply rows `offsets[e]` to `offsets[e + 1]` by matrix e of the stack, and add row e of
    the bias [stack, outputs]. Later rows of the result may hold anything."""
    rows = dequantized(x)
    out = rows.new_empty(len(rows), weight.outputs, dtype=x.dtype)
    for expert, (start, stop) in enumerate(pairwise(offsets.tolist())):
        if start < stop:
            product = multiply(rows[start:stop], weight, expert)
            out[start:stop] = product if bias is None else product + bias[expert]
    return out


def _try_combine(combine: Any, spec: MixtureSpec, samples: Samples) -> Iterator[Tensor]:
    for tokens in samples.token_counts(1, 37):
        y = samples.normal(tokens * spec.top_k, spec.width)
        places = samples.integers(len(y), tokens, spec.top_k)
        weights = samples.normal(tokens, spec.top_k, dtype="float32")
        y[-1:] = torch.nan
        weights *= places < len(y) - 1
        yield combine(y, places, weights, None)
        yield combine(y, places, weights, samples.normal(tokens, spec.width))


@op(MixtureSpec, _try_combine)
def combine(y: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    """Each token's weighted sum of its experts' outputs, plus `shared`, which is not weighted.

    An output whose weight is 0 is not read.
    """
    weights = weights[..., None]
    total = (y[places] * weights).where(weights != 0, 0).sum(1)
    return (total if shared is None else total + shared).to(y.dtype)


def experts_options(spec: ExpertsSpec, biases: Sequence[Tensor]) -> dict[str, Any]:
    """Return the keywords for a call of `experts`: only those whose spec fields are set."""
    options: dict[str, Any] = {} if spec.gated else {"gated": False}
    if spec.bias:
        options["biases"] = tuple(biases)
    if spec.swiglu:
        options["swiglu"] = spec.swiglu
    return options


def _sample_update(projection: int, x: Tensor, out: Tensor, places: Tensor | None) -> None:
    """An `adapt` that needs no weights, for trials."""
    out.view(len(x), -1).add_(x[:, projection, None])


def sample_experts(
    spec: ExpertsSpec, samples: Samples, few: int, std: float = 1
) -> tuple[list[Weight], dict[str, Any]]:
    """Return random `gate_up` and `down` stacks, and the keywords for inputs of that `std`.

    There are `few` experts, except where kernels compete: a vendor's library may choose its code
    by the number of experts, so there it is the real one if that takes less than 4 GiB.
    """
    nbytes = spec.experts * spec.gate_up.nbytes((2 + spec.gated) * spec.inner, spec.width)
    real = samples.platform.times_rivals and nbytes < 4 << 30
    count = max(spec.top_k, spec.experts if real else min(spec.experts, few))
    stacks = [
        samples.weight(spec.gate_up, (1 + spec.gated) * spec.inner, spec.width, count),
        samples.weight(spec.down, spec.width, spec.inner, count),
    ]
    biases = [samples.normal(count, each.outputs, std=std) for each in stacks if spec.bias]
    return stacks, experts_options(spec, biases) | ({"adapt": _sample_update} if spec.lora else {})


def _try_experts(experts: Any, spec: ExpertsSpec, samples: Samples) -> Iterator[Tensor]:
    std = spec.swiglu.limit * 0.7 if spec.swiglu else 1  # so that some values pass the limit
    stacks, options = sample_experts(spec, samples, 4, std)
    gate_up, down = (replace(weight, input_scale=0.02) for weight in stacks)
    count = gate_up.stack
    rows_per_expert = (0, 5, 21, 37, 131) if samples.platform.compiles else (0, 5, 37, 131)
    usual = (max(1, rows * count // spec.top_k) for rows in rows_per_expert)
    for tokens in samples.token_counts(*usual):
        x, scheme = samples.normal(tokens, spec.width, std=std), spec.gate_up.activations
        ids = samples.normal(tokens, count + spec.partial, dtype="float32").topk(spec.top_k).indices
        weights = samples.normal(tokens, spec.top_k, dtype="float32") * (ids < count)
        inputs = (x, quantize(x, scheme, gate_up.input_scale) if scheme else None, gate_up, down)
        yield experts(*inputs, ids.int(), weights, None, spec.kind, **options)
        if tokens == 1:
            shared = samples.normal(tokens, spec.width, std=0.3 * std**2)
            yield experts(*inputs, ids.int(), weights, shared, spec.kind, **options)


@op(ExpertsSpec, _try_experts, tolerance=3e-5, fusion=True, capturable=False)
def experts(
    x: Tensor,
    rounded: Quantized | None,
    gate_up: Weight,
    down: Weight,
    ids: Tensor,
    weights: Tensor,
    shared: Tensor | None,
    kind: str,
    gated: bool = True,
    biases: tuple[Tensor, Tensor] | None = None,
    swiglu: Swiglu | None = None,
    adapt: Callable[[int, Tensor, Tensor, Tensor | None], None] | None = None,
) -> Tensor:
    """Run each token through its experts, with the activation `kind`, and combine the results.

    `rounded` is x quantised for `gate_up`, if that takes quantised inputs. An id equal to the size
    of the stack is an expert of another rank, and has the weight 0. `biases` are those of
    `gate_up` and `down`, each [stack, outputs]; the routing weights scale the second too.

    `adapt(projection, x, out, places)` adds LoRA updates to the result of `gate_up` (0) and of
    `down` (1), given its unquantised input. Both have a contiguous row for each of a token's
    experts, at `places` or else in the order of `ids`. Without `places`, x may be the tokens.
    """

    def project(index: int, rows: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        scheme = weight.packing.activations
        inputs = quantize(rows, scheme, weight.input_scale) if scheme else rows
        out = grouped_linear(inputs, weight, offsets, bias)
        if adapt:
            adapt(index, rows, out, places)
        return out

    gate_up_bias, down_bias = biases or (None, None)
    copies, offsets, places = dispatch(x, ids, gate_up.stack)
    inner = activation(project(0, copies, gate_up, gate_up_bias), kind, gated, swiglu)
    return combine(project(1, inner, down, down_bias), places, weights, shared)
