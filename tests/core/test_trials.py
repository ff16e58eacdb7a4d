"""What a kernel is offered, and whether its trial would catch it out."""

import gc
import weakref

import pytest
import torch
from msgspec import structs

from core import attention as caching_ops
from core import ops
from core.attention import AttentionSpec, CacheSpec, IndexSpec, LatentSpec, attention, indexer, mla
from core.kernels import compatibility, workloads
from core.kernels.compare import mismatch
from core.platforms.reference import ReferencePlatform
from core.plugins import Kernel
from core.settings import EngineSettings
from core.weights import Activations, Packing

BF16, FP32 = Packing("bfloat16"), Packing("float32")
SWIGLU = ops.Swiglu(7.0, 1.702, 1.0)


def grouped(window=None, ratio=1, **fields):
    cache = CacheSpec((("k", 2, 32), ("v", 2, 32)), "bfloat16", 16, window, ratio)
    return AttentionSpec("bfloat16", 4, 2, 32, 0.2, cache, **fields)


def experts(kind="silu", **fields):
    return ops.ExpertsSpec("bfloat16", 32, 48, 8, 2, kind, BF16, BF16, **fields)


def state(heads, width):
    return CacheSpec((("state", heads, width),), "float32", 1, per_request=True)


@pytest.fixture
def platform():
    return ReferencePlatform(EngineSettings(model="m"))


def kernel(op="experts", **options):
    return Kernel(op, "guest", "a:b", platforms=("reference",), **options)


@pytest.mark.parametrize(
    ("spec", "feature"),
    [
        (grouped(sinks=True), "sinks"),
        (grouped(soft_cap=50.0), "soft_cap"),
        (grouped(8, chunked=True), "chunked"),
        (grouped(shared_kv=True), "shared_kv"),
        (grouped(write_only=True), "write_only"),
        (grouped(ratio=4), "cache.ratio"),
        (experts("relu2"), "kind=relu2"),
        (experts(gated=False), "gated"),
        (experts(bias=True), "bias"),
        (experts(swiglu=SWIGLU), "swiglu"),
        (
            ops.ActivationQuantizeSpec("float32", 8, Activations("e4m3fn"), "relu2", False),
            "kind=relu2",
        ),
        (ops.LinearSpec("float32", 8, 8, FP32, False, expert_bias=True), "expert_bias"),
        (ops.NormSpec("bfloat16", 8, fp32_weight=True), "fp32_weight"),
        (ops.NormQuantizeSpec("bfloat16", 8, Activations("e4m3fn"), True), "fp32_weight"),
    ],
    ids=str,
)
def test_a_newer_feature_rules_out_a_kernel_that_does_not_list_it(platform, spec, feature):
    def check(spec, platform):
        raise AssertionError("it was offered the spec")

    reason = compatibility.unsupported_reason(kernel(check=check), spec, platform)
    assert reason == f"its `supports` does not list {feature}"
    assert compatibility.unsupported_reason(kernel(supports=(feature,)), spec, platform) is None


def test_a_field_that_core_adds_is_guarded_unasked_but_a_plugins_own_is_not():
    class PluginSpec(ops.NormSpec, frozen=True):
        extra: int = 0

    class FutureSpec(ops.NormSpec, frozen=True):
        __module__ = "core.ops.future"
        extra: int = 0

    assert [*compatibility.newer_features(PluginSpec("float32", 8, extra=1))] == []
    assert [*compatibility.newer_features(FutureSpec("float32", 8, extra=1))] == ["extra"]
    assert [*compatibility.newer_features(FutureSpec("float32", 8))] == []


def test_no_op_of_core_requires_a_declaration_for_its_plainest_spec():
    every = [*vars(ops).values(), *vars(caching_ops).values()]
    for op in (each for each in every if isinstance(each, ops.Op)):
        required = {field.name: 1 for field in structs.fields(op.spec) if field.required}
        plain = op.spec(**required | ({"kind": "silu"} if "kind" in required else {}))
        assert [*compatibility.newer_features(plain)] == [], op
    assert [
        *compatibility.newer_features(caching_ops.ConvSpec("float32", 8, 4, False, state(3, 8)))
    ] == []


@pytest.fixture
def fault(platform, monkeypatch):
    """Runs the trial of an implementation in this process."""

    def run(op, spec, implementation, sizes=()):
        monkeypatch.setitem(globals(), "on_trial", implementation)
        return mismatch(op, spec, f"{__name__}:on_trial", None, platform, sizes)

    return run


def ignoring(**fields):
    """A backend that computes as if those fields of its spec had these values."""

    class Backend(attention.reference):
        def __call__(self, batch, cache, q, k, v, *sinks):
            real = self.spec
            self.spec = structs.replace(real, **fields)
            out = super().__call__(batch, cache, q, k, v, *sinks[: self.spec.sinks])
            self.spec = real
            return out

    return Backend


@pytest.mark.parametrize(
    ("spec", "fields"),
    [
        (grouped(4096), {"cache": grouped().cache}),
        (grouped(4096), {"cache": grouped(2048).cache}),
        (grouped(128), {"cache": grouped(129).cache}),
        (grouped(8192, chunked=True), {"chunked": False}),
        (grouped(sinks=True), {"sinks": False}),
        (grouped(soft_cap=50.0), {"soft_cap": 0}),
    ],
    ids=["no window", "short window", "off by one", "no chunks", "no sinks", "no cap"],
)
def test_a_backend_that_ignores_part_of_its_spec_fails(fault, spec, fields):
    assert fault(attention, spec, ignoring()) is None
    assert "differs" in fault(attention, spec, ignoring(**fields))


def test_a_shared_kv_backend_is_tried_without_keys(fault):
    class AlwaysWrites(attention.reference):
        def __call__(self, batch, cache, q, k, v):
            k, v = (q[:, :2] if x is None else x for x in (k, v))
            return super().__call__(batch, cache, q, k, v)

    assert fault(attention, grouped(), AlwaysWrites) is None
    assert "differs" in fault(attention, grouped(shared_kv=True), AlwaysWrites)


def test_a_write_only_backend_is_tried_without_queries(fault):
    class NeedsQueries(attention.reference):
        def __call__(self, batch, cache, q, k, v):
            return None if q is None else super().__call__(batch, cache, q, k, v)

    assert fault(attention, grouped(), NeedsQueries) is None
    assert "differs" in fault(attention, grouped(write_only=True), NeedsQueries)


def test_sparse_attention_is_tried_beyond_the_real_top_k(fault):
    class TakesTheFirst(indexer.reference):
        def __call__(self, batch, *inputs):
            out = super().__call__(batch, *inputs)
            return out if out.shape[1] < 2048 else out.where(out < 0, torch.arange(2048).int())

    class ReadsHalf(mla.reference):
        def __call__(self, *inputs):
            return super().__call__(*inputs[:-1], inputs[-1][:, :1024])

    keys = CacheSpec((("key", 1, 8),), "float32", 16)
    latents = CacheSpec((("latent", 1, 16), ("rope", 1, 8)), "float32", 16)
    assert "differs" in fault(indexer, IndexSpec("float32", 2, 8, 2048, keys), TakesTheFirst)
    assert "differs" in fault(mla, LatentSpec("float32", 2, 16, 8, 0.2, True, latents), ReadsHalf)


@pytest.mark.parametrize(
    ("fields", "change"),
    [
        ({"swiglu": SWIGLU}, lambda swiglu: {"swiglu": structs.replace(swiglu, limit=1e9)}),
        ({"swiglu": SWIGLU}, lambda swiglu: {"swiglu": structs.replace(swiglu, offset=0)}),
        *(
            (
                {"swiglu": SWIGLU, "bias": True},
                lambda swiglu, biases, keep=keep: {
                    "swiglu": swiglu,
                    "biases": (biases[0] * keep, biases[1] * (1 - keep)),
                },
            )
            for keep in (0, 1)
        ),
    ],
    ids=["no clamp", "no offset", "no first bias", "no second bias"],
)
def test_experts_that_ignore_part_of_their_spec_fail(fault, fields, change):
    def careless(*args, **options):
        return ops.experts(*args, **change(**options))

    assert "differs" in fault(ops.experts, experts(**fields), careless)


def test_a_path_that_only_some_sizes_take_is_tried(fault, platform):
    def wrong_at_4_tokens(x, *rest):  # with the signature of API 1, which has no keywords
        return ops.experts(x, *rest) * (len(x) != 4)

    class WrongWithOneSplit(attention.reference):
        def __call__(self, batch, *inputs):
            return super().__call__(batch, *inputs) * (len(batch.rows) < 33)

    platform.compiles = True
    for op, spec, broken, size in (
        (ops.experts, experts(), wrong_at_4_tokens, 4),
        (attention, grouped(), WrongWithOneSplit, 33),
    ):
        for declared, caught in (((), False), (lambda *_, size=size: [size], True), (None, True)):
            sizes = compatibility.trial_sizes(kernel(op.name, trial_sizes=declared), spec, platform)
            assert bool(fault(op, spec, broken, sizes)) == caught


def test_a_collective_keeps_its_group_until_its_result_is_on_the_host(fault):
    alive = []

    class InFlight(torch.Tensor):
        def cpu(self):
            gc.collect(0)
            alive.append(self.group() is not None)
            return self.as_subclass(torch.Tensor)

    def all_gather(x, group):
        result = ops.all_gather(x, group).as_subclass(InFlight)
        result.group = weakref.ref(group)
        return result

    assert fault(ops.all_gather, ops.CollectiveSpec("int32", 4), all_gather) is None
    assert alive == [True]


@pytest.mark.parametrize(
    ("op", "spec"),
    [
        (attention, grouped(8, sinks=True, rotary_dim=8)),
        (ops.experts, experts(bias=True, swiglu=SWIGLU)),
        (ops.experts, experts("relu2", gated=False)),
        (ops.activation, ops.ActivationSpec("float32", "silu", 8, True, SWIGLU)),
        (ops.gated_mul, ops.GateSpec("float32", "sigmoid", 8, "token")),
        (ops.soft_cap, ops.SoftCapSpec("bfloat16", 8)),
        (caching_ops.causal_conv, caching_ops.ConvSpec("float32", 8, 4, True, state(3, 8))),
        (
            caching_ops.gated_delta_rule,
            caching_ops.DeltaRuleSpec("float32", 1, 2, 4, 8, state(2, 32)),
        ),
        (caching_ops.ssm_scan, caching_ops.ScanSpec("float32", 1, 2, 4, 8, state(2, 32))),
        (caching_ops.gated_rms_norm, caching_ops.GatedNormSpec("float32", 2, 8, False)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_workload_gives_the_same_result_each_time_it_is_timed(platform, op, spec):
    for size in (workloads.Size(3, context=20), workloads.Size(20, decoding=False)):
        workload = workloads.build(op, spec, op.reference, ops.Samples(spec, platform), size)
        first = workload.call()
        assert first.isfinite().all()
        assert torch.equal(workload.call(), first)
        assert workload.nbytes >= first.nbytes
