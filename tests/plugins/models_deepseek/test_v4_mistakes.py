"""Each known way to get V4 wrong is made once, to show that the comparison or a trial sees it."""

import sys
from dataclasses import replace

import pytest
import torch

from core import ops
from core.attention import compress, compressed, compressed_attention
from core.kernels.compare import mismatch
from core.platforms.reference import ReferencePlatform
from core.settings import EngineSettings
from core_models_deepseek.v4 import attention, block, model
from tests.plugins.models_common.test_mistakes import Run, built_with, config, tensors
from tests.support import hub
from tests.support.checkpoints import random_tokens
from tests.support.deepseek_v4 import SMALL, compressed_spec, pooling_spec, publish
from tests.support.oracle import errors, tiny

NORM_ROPE, STREAMS = (sys.modules[f"core.ops.{name}"] for name in ("norm_rope", "streams"))


def wrapped(owner, name, wrong):
    """`wrong` takes the right function, and then its arguments."""

    def mistake(run):
        right = getattr(owner, name)
        run.monkeypatch.setattr(owner, name, lambda *args, **more: wrong(right, *args, **more))

    return mistake


def together(*mistakes):
    return lambda run: [mistake(run) for mistake in mistakes]


def rotating(arrange):
    """The rope is applied to each head's values in another order."""

    def rotate(right, x, *args, **more):
        order = arrange(torch.arange(x.shape[2]))
        return right(x[..., order], *args, **more)[..., order.argsort()]

    return together(*(wrapped(each, "rotate_last", rotate) for each in (NORM_ROPE, compressed)))


def halves_swapped(axis):
    return lambda tensor: tensor.roll(tensor.shape[axis] // 2, axis)


def rope_of(kind, **wrong):
    def build(right, width, parameters, **more):
        chosen = (parameters["rope_type"] == "yarn") == (kind == "compress")
        return right(width, parameters | wrong if chosen else parameters, **more)

    return wrapped(model, "Rotary", build)


def bias_in_the_weights(right, router, x):
    ids, _ = right(router, x)
    scores = (torch.nn.functional.softplus(router._logits(x)).sqrt() + router.bias).gather(
        1, ids.long()
    )
    return ids, scores / scores.sum(1, keepdim=True) * 1.5


MISTAKES = {
    "routed experts not clamped": built_with(block, "Experts", swiglu=None),
    "the shared expert not clamped": built_with(block, "GatedMLP", swiglu=None),
    "queries not normed": wrapped(
        attention.ops, "Heads", lambda right, n, *a, **k: right(n, *a, **k | {"normed": n == 1})
    ),
    "rope on the first values": rotating(lambda at: at.roll(-8)),
    "rope on halves": rotating(lambda at: torch.cat([at[:-8], at[-8:].view(2, 4).T.flatten()])),
    "the output not rotated back": wrapped(compressed, "rotate_last", lambda _, x, *a, **k: x),
    "the scale of the values without rope": built_with(
        sys.modules["core.layers.compressed"], "CompressedSpec", scale=24**-0.5
    ),
    "wo_a's groups swapped": tensors("*.o_a_proj.weight", halves_swapped(0)),
    "no sinks": tensors("*.sinks", lambda t: t - 100),
    "a window of 127": config(sliding_window=127),
    "no position bias": tensors("*.position_bias", torch.zeros_like),
    "entries rotated at their last token": wrapped(
        attention.ops, "Heads", lambda right, *a, **k: right(*a, **k | {"ratio": 1})
    ),
    "the overlap's halves swapped": together(
        tensors("*.1.self_attn.compressor.[kg]*_proj.weight", halves_swapped(0)),
        tensors("*.1.self_attn.compressor.position_bias", halves_swapped(1)),
    ),
    "the newest entry of 128 unseen": wrapped(
        compressed, "_seen_entries", lambda right, complete, *a: right(complete - 1, *a)
    ),
    "no top-k": config(index_topk=512),
    "the indexer's heads unweighted": wrapped(
        attention.EntryIndex,
        "forward",
        lambda right, self, q, k, w, b: right(self, q, k, w * 0 + 1, b),
    ),
    "window layers with the other base": rope_of("main", rope_theta=160_000),
    "compressed layers with the other base": rope_of("compress", rope_theta=10_000),
    "compressed layers without YaRN": rope_of("compress", rope_type="default"),
    "YaRN's magnitude applied": rope_of("compress", attention_factor=None),
    "the mixing not transposed": wrapped(STREAMS, "_sinkhorn", lambda right, *a: right(*a).mT),
    "one Sinkhorn round": config(hc_sinkhorn_iters=1),
    "output gates not doubled": tensors("*.o_b_proj.weight", lambda t: t / 2),
    "sigmoid scores": config(scoring_func="sigmoid"),
    "no routing bias": tensors("*.e_score_correction_bias", torch.zeros_like),
    "the routing bias in the weights": wrapped(block.Router, "forward", bias_in_the_weights),
    "routing weights not scaled": config(routed_scaling_factor=1.0),
    "hash layers routed by score": wrapped(
        block.HashRouter,
        "forward",
        lambda _, self, x, ids: ops.route(self._logits(x), None, self.rule),
    ),
}
QUICK = ("routed experts not clamped", "the mixing not transposed", "no top-k")


@pytest.mark.parametrize(
    "mistake", [pytest.param(m, marks=[pytest.mark.full] * (m not in QUICK)) for m in MISTAKES]
)
def test_the_comparison_catches(tmp_path, monkeypatch, mistake):
    run = Run(hub.weights("deepseek-v4"), monkeypatch)
    MISTAKES[mistake](run)
    llm = tiny(
        publish(tmp_path, run.tensors, SMALL | run.config), platform="reference", dtype="float32"
    )
    error = errors(llm, hub.oracle("deepseek-v4"), random_tokens(270)).max()
    print(f"{mistake}: {error:.2f}")
    assert error > 0.02  # ten times what the comparison allows


class WrongInLongContexts(compressed_attention.reference):
    """Like a kernel that turns to noise once a token has more entries than one tile."""

    def __call__(self, batch, cache, *inputs):
        far = batch.positions > self.spec.entries.ratio * (self.spec.top_k or 256)
        return super().__call__(batch, cache, *inputs) * ~far[:, None, None]


class IgnoresTheSelection(compressed_attention.reference):
    def __call__(self, batch, cache, *inputs):
        return super().__call__(batch, cache, *inputs[:-1], None)


class ReadsFnuzAsFn(compressed_attention.reference):
    def __call__(self, batch, cache, q, kv, sinks, table, pages, *rest):
        return super().__call__(
            batch, cache, q, kv, sinks, table, pages.view(torch.float8_e4m3fn), *rest
        )


class ForgetsTheUnfinishedGroup(compress.reference):
    def __call__(self, batch, cache, *inputs):
        return super().__call__(
            replace(batch, initial_slots=batch.initial_slots * 0), cache, *inputs
        )


@pytest.mark.parametrize(
    ("op", "kernel", "spec"),
    [
        (compressed_attention, WrongInLongContexts, compressed_spec(ratio=128)),
        (compressed_attention, WrongInLongContexts, compressed_spec(ratio=4, top_k=1024)),
        (compressed_attention, IgnoresTheSelection, compressed_spec(ratio=4, top_k=512)),
        (compressed_attention, ReadsFnuzAsFn, compressed_spec(cache="float8_e4m3fnuz", ratio=128)),
        (compress, ForgetsTheUnfinishedGroup, pooling_spec(16, 128)),
    ],
)
def test_a_trial_catches(op, kernel, spec):
    platform = ReferencePlatform(EngineSettings())
    assert "differs" in mismatch(op, spec, f"{__name__}:{kernel.__name__}", None, platform)
