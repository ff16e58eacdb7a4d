"""Single layers against transformers' modules, on ranks that are threads connected by gloo."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.llama4 import modeling_llama4 as llama4
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

from core import layers, ops
from core.attention import Batch
from core.errors import StartupError
from core.kernels.selection import KernelChoice
from core.layers.input_quantizer import InputQuantizer
from core.loading.shards import ShardedCheckpoint
from core.parallel import Group
from core.parallel.layout import Groups
from core.platforms.reference import ReferencePlatform
from core.settings import EngineSettings
from core.weights import Activations, Unquantized

HIDDEN, WIDTH, EXPERTS, TOKENS = 32, 48, 5, 21


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


def named(**modules):
    parent = nn.Module()
    for name, module in modules.items():
        setattr(parent, name, module)
    return parent


def load(module, context):
    """Plan and load as the engine does, with every op on its reference. Returns a list that
    collects the site and the first argument of each call."""
    found = [(n, m) for n, m in module.named_modules(prefix="m") if isinstance(m, layers.Layer)]
    found.sort(key=lambda item: item[1].late)
    for name, layer in found:
        layer.plan(context, name)
    calls = []
    for site in context.sites.values():
        KernelChoice(site, None, {}).bind(None)

        def run(*args, site=site, **options):
            calls.append((site, args[0]))
            return site.implementation(*args, **options)

        site.run = run
    for _, layer in found:
        layer.load(context)
    return calls


@pytest.fixture
def on_ranks(tmp_path):
    """Calls `work(context)` on each rank of a group, and returns the results in rank order."""

    def run(work, tensors=None, size=1, axis="tensor", dtype="float32", **settings):
        path = tmp_path / "model.safetensors"
        save_file({f"m.{name}": t.contiguous() for name, t in (tensors or {}).items()}, path)
        store = torch.distributed.HashStore()
        platform = ReferencePlatform(EngineSettings(model="m", dtype=dtype, **settings))

        @torch.no_grad()
        def rank(index):
            group = Group(index, size)
            if size > 1:
                group = replace(group, backend=platform.connect(store, group, "127.0.0.1", 60))
            checkpoint = ShardedCheckpoint([path], "")
            weights, groups = Unquantized(checkpoint), Groups(**{axis: group})
            precision = platform.precision(dtype)
            return work(layers.Context(platform, precision, checkpoint, weights, 64, groups)), group

        with ThreadPoolExecutor(size) as pool:
            return [result for result, _ in list(pool.map(rank, range(size)))]

    return run


def randomized(module):
    generator = torch.Generator().manual_seed(0)
    for tensor in module.state_dict().values():
        tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.5)
    return module.eval().requires_grad_(False)


def gpt_oss_moe():
    config = transformers.GptOssConfig(
        hidden_size=HIDDEN,
        intermediate_size=WIDTH,
        num_local_experts=EXPERTS,
        num_experts_per_tok=2,
        swiglu_limit=2.0,
    )
    options = {
        "bias": True,
        "swiglu": ops.Swiglu(2.0, 1.702, 1.0),
        "stacked": layers.StackedLayout(transposed=True, interleaved=True),
    }
    return gpt_oss.GptOssMLP(config), lambda: named(
        router=layers.Router(HIDDEN, EXPERTS, 2, linear_bias=True, norm=1),
        experts=layers.Experts(HIDDEN, WIDTH, EXPERTS, 2, **options),
    )


def llama4_moe():
    config = transformers.Llama4TextConfig(
        hidden_size=HIDDEN,
        intermediate_size=WIDTH,
        num_local_experts=EXPERTS,
        num_experts_per_tok=2,
    )
    options = {"weight_inputs": True, "stacked": layers.StackedLayout(transposed=True)}
    return llama4.Llama4TextMoe(config), lambda: named(
        router=layers.Router(HIDDEN, EXPERTS, 2, scoring="sigmoid"),
        shared_expert=(shared := layers.GatedMLP(HIDDEN, WIDTH, "silu")),
        experts=layers.Experts(HIDDEN, WIDTH, EXPERTS, 2, shared=shared, **options),
    )


def qwen_moe(mlp=layers.GatedMLP):
    config = transformers.Qwen3_5MoeTextConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=WIDTH,
        shared_expert_intermediate_size=WIDTH,
        num_experts=EXPERTS,
        num_experts_per_tok=2,
    )
    shape, stacked = (HIDDEN, WIDTH, EXPERTS, 2), layers.StackedLayout()
    return qwen.Qwen3_5MoeSparseMoeBlock(config), lambda: named(
        gate=layers.Router(HIDDEN, EXPERTS, 2, norm=1),
        shared_expert=(shared := mlp(HIDDEN, WIDTH, "silu")),
        shared_expert_gate=(gate := layers.SharedExpertGate(HIDDEN)),
        experts=layers.Experts(*shape, shared=shared, shared_gate=gate, stacked=stacked),
    )


def custom_shared_moe():
    class OwnForward(layers.GatedMLP):
        def forward(self, x):
            return self.down_proj(self.act(self.gate_up_proj(x)))

    return qwen_moe(OwnForward)


def nemotron_moe():
    config = transformers.NemotronHConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=WIDTH,
        moe_shared_expert_intermediate_size=WIDTH,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=2,
    )
    stacked = layers.StackedLayout(names=("up_proj", "down_proj"))
    options = {"activation": "relu2", "gated": False, "stacked": stacked}
    return nemotron.NemotronHMoE(config), lambda: named(
        gate=layers.Router(HIDDEN, EXPERTS, 2, scoring="sigmoid", bias=True, norm=1),
        shared_experts=(shared := layers.MLP(HIDDEN, WIDTH, "relu2")),
        experts=layers.Experts(HIDDEN, WIDTH, EXPERTS, 2, shared=shared, **options),
    )


LAYOUTS = {
    "one rank": {},
    "tp2": {"size": 2},
    "ep2": {"size": 2, "enable_expert_parallel": True},
    "dp attention": {"size": 2, "axis": "attention"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "family", [gpt_oss_moe, llama4_moe, qwen_moe, custom_shared_moe, nemotron_moe]
)
def test_experts_match_transformers(on_ranks, family, layout):
    oracle, build = family()
    tensors = randomized(oracle).state_dict()

    def work(context):
        moe, x = build(), randn(TOKENS, HIDDEN) + context.groups.attention.rank
        calls = load(moe, context)
        routing = next(moe.children())(x)
        unfused = moe.experts(x, routing)
        reductions = sum(site.op is ops.all_reduce for site, _ in calls)
        moe.experts.fusion.fused = True
        return x, (unfused, moe.experts(x, routing)), reductions, calls

    for x, outputs, reductions, calls in on_ranks(work, tensors, **LAYOUTS[layout]):
        expected = oracle(x[None])
        expected = expected[0] if isinstance(expected, tuple) else expected
        for output in outputs:
            assert_close(output, expected.view(x.shape))
        if family is not custom_shared_moe:
            assert reductions == (layout in ("tp2", "ep2"))  # DP attention has a reduce-scatter
        for site, sent in calls:
            if isinstance(site.spec, ops.CollectiveSpec):
                assert (sent.dtype, sent.shape[1]) == (
                    getattr(torch, site.spec.dtype),
                    site.spec.width,
                )


def test_a_shared_expert_is_still_a_whole_mlp_when_called_alone(on_ranks):
    oracle, build = qwen_moe()
    tensors, x = randomized(oracle).state_dict(), randn(TOKENS, HIDDEN)

    def work(context):
        load(moe := build(), context)
        return moe.shared_expert(x)

    for output in on_ranks(work, tensors, size=2):
        assert_close(output, oracle.shared_expert(x))


def chunk_batch(start, stop):
    positions = torch.arange(start, stop, dtype=torch.int32)
    fields = ([0, stop - start], [stop], [0], [[1, 2]])
    ints = (torch.tensor(field, dtype=torch.int32) for field in fields)
    return Batch(positions, positions, positions + 16, *ints)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "options",
    [{"sinks": "sink_bias", "window": 6}, {"soft_cap": 1.5}, {"window": 8, "chunked": True}],
    ids=str,
)
def test_attention_and_its_kv_reader_match_transformers(on_ranks, options, size):
    q, other_q, k, v = randn(TOKENS, 12, 8).split([4, 4, 2, 2], dim=1)
    sinks = randn(4)

    def work(context):
        source = layers.Attention(4, 2, 8, shared_kv=True, **options)
        both = named(source=source, reader=layers.SharedKVAttention(source))
        load(both, context)
        for layer in both.children():
            layer.allocate(3, context.platform)
        assert both.reader.page_bytes == 0 < source.page_bytes
        queries, keys = context.split_heads(4, 2)
        if not len(queries):
            return torch.empty(2, TOKENS, 0)
        outputs = []
        for start, stop in ((0, 11), (11, 20), (20, TOKENS)):
            source.backend.prepare(batch := chunk_batch(start, stop))
            kv = (x[start:stop, keys.span] for x in (k, v))
            own = source(q[start:stop, queries.span], *kv, batch)
            outputs.append(
                torch.stack([own, both.reader(other_q[start:stop, queries.span], batch)])
            )
        return torch.cat(outputs, dim=1)

    i, j = torch.arange(TOKENS)[:, None], torch.arange(TOKENS)
    window = options.get("window", TOKENS)
    near = i // window == j // window if "chunked" in options else i - j < window
    mask = torch.where((j <= i) & near, 0, -torch.inf)[None, None]
    module = named(num_key_value_groups=2, sinks=sinks, head_dim=8).eval()
    eager = (gpt_oss if "sinks" in options else gemma2).eager_attention_forward
    outputs = torch.cat(on_ranks(work, {"sink_bias": sinks}, size), dim=-1)
    for output, queries in zip(outputs, (q, other_q), strict=True):
        inputs = (x.transpose(0, 1)[None] for x in (queries, k, v))
        expected = eager(module, *inputs, mask, scaling=8**-0.5, softcap=options.get("soft_cap"))
        assert_close(output, expected[0][0].flatten(1))


@pytest.mark.parametrize("size", [1, 2])
def test_a_gated_query_projection_is_sharded_by_heads(on_ranks, size):
    """Two ranks hold 2 and 1 of the 3 heads, so the second has padding."""
    x, weights = randn(TOKENS, HIDDEN), {"q": randn(48, HIDDEN), "k": randn(8, HIDDEN)}

    def work(context):
        projection = layers.QKVLinear(HIDDEN, 3, 1, 8, parts=("q", "k"), gated=True)
        gate = layers.Gate("sigmoid", 8, heads=(3, 1))
        load(named(qkv=projection, gate=gate), context)
        q, k, gates = projection(x)
        assert_close(k[:, 0], x @ weights["k"].T)
        return gate(q.flatten(1), gates)

    q, gates = (x @ weights["q"].T).view(TOKENS, 3, 16).chunk(2, dim=-1)
    outputs = on_ranks(work, {f"{name}.weight": w for name, w in weights.items()}, size)
    assert_close(torch.cat(outputs, dim=1)[:, :24], (q * gates.sigmoid()).flatten(1))


def test_a_norm_by_one_plus_w_keeps_small_weights_in_bfloat16(on_ranks):
    oracle, x = gemma2.Gemma2RMSNorm(HIDDEN).bfloat16(), randn(TOKENS, HIDDEN).bfloat16()
    oracle.weight.data.fill_(0.003)  # 1.003 rounds to 1 in bf16

    def work(context):
        offset = layers.RMSNorm(HIDDEN, 1e-6, offset=1.0)
        weightless = layers.RMSNorm(HIDDEN, 1e-6, weighted=False)
        load(named(offset=offset, weightless=weightless), context)
        return offset(x)[0], weightless(x)[0]

    ((offset, weightless),) = on_ranks(
        work, {"offset.weight": oracle.weight.data}, dtype="bfloat16"
    )
    assert torch.equal(offset, oracle(x))
    assert torch.equal(weightless, gemma2.Gemma2RMSNorm(HIDDEN)(x))
    assert not torch.equal(offset, weightless)


def test_proportional_rope_has_the_frequencies_of_transformers():
    rope = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    rope["factor"] = 2.0
    config = transformers.LlamaConfig(head_dim=512, rope_parameters=rope)
    expected = ROPE_INIT_FUNCTIONS["proportional"](config)[0]
    torch.testing.assert_close(layers.Rotary(512, rope).frequencies, expected, atol=0, rtol=1e-6)


def test_embeddings_are_scaled_and_logits_capped(on_ranks):
    table, ids = randn(40, HIDDEN), torch.arange(40, dtype=torch.int32)

    def work(context):
        embedding = layers.Embedding(40, HIDDEN, scale=2.5)
        head = layers.LMHead(HIDDEN, 40, tied_to=embedding, soft_cap=30)
        load(named(embedding=embedding, head=head), context)
        return head(embedding(ids))

    for logits in on_ranks(work, {"embedding.weight": table}, size=2):
        assert_close(logits, 30 * torch.tanh(2.5 * table @ table.T / 30))


class Counting(nn.Module):
    hands_on = (layers.Handoff((3,)), None, layers.Handoff((2, 5), "int32"))

    def forward(self, x, residual, batch, counts):
        return x * 2, None, counts + 1


def test_what_blocks_hand_on_crosses_pipeline_stages(on_ranks):
    x, counts = randn(TOKENS, 3).bfloat16(), torch.arange(TOKENS * 10).int().view(-1, 2, 5)

    def work(context):
        stack = layers.Stack([Counting() for _ in range(4)], 3)
        stack.keep(context.groups.stages)
        load(stack, context)
        stack.receive(TOKENS)
        stack[-1].register_forward_hook(lambda _, args, result: results.append(result))
        stack(x, None, None, counts if stack.first else None)
        stack.send(TOKENS)
        return stack  # which must outlive its send

    results = []
    on_ranks(work, size=3, axis="stages", dtype="bfloat16")
    ((out, residual, counted),) = results
    assert torch.equal(out, x * 16)
    assert residual is None
    assert torch.equal(counted, counts + 4)


def test_a_block_that_hands_on_more_than_it_declares_is_refused(on_ranks):
    def work(context):
        blocks = [Counting(), Counting()]
        blocks[0].hands_on = Counting.hands_on[:2]
        stack = layers.Stack(blocks, 3)
        stack.keep(Group(0, 2))
        load(stack, context)
        stack(randn(1, 3), None, None, torch.zeros(1, 2, 5).int())

    with pytest.raises(StartupError, match="`hands_on` declares"):
        on_ranks(work)


def test_a_pipeline_never_separates_layers_that_share_a_cache():
    def kept(rank, size):
        own = [layers.Attention(2, 1, 8, shared_kv=True) for _ in range(4)]
        stack = layers.Stack([*own, *(layers.SharedKVAttention(a) for a in own[2:])], 16)
        stack.keep(Group(rank, size))
        return [i for i, block in enumerate(stack) if not isinstance(block, nn.Identity)]

    assert [kept(rank, 2) for rank in range(2)] == [[0, 1], [2, 3, 4, 5]]
    assert [kept(rank, 3) for rank in range(3)] == [[0], [1], [2, 3, 4, 5]]
    with pytest.raises(StartupError, match="at most -pp 3"):
        kept(0, 4)


def test_an_input_is_quantised_once_and_its_tensor_carries_nothing(on_ranks):
    def work(context):
        first, second = (InputQuantizer(context, HIDDEN, Activations("e4m3fn")) for _ in range(2))
        consumer = named(input_quantizer=first)
        norm = layers.RMSNorm(HIDDEN, 1e-6, weighted=False, feeds=consumer)
        calls = load(norm, context)
        x = norm(randn(TOKENS, HIDDEN))[0]
        assert first(x) is second(x)
        assert [site.op for site, _ in calls] == [ops.rms_norm_quantize]
        assert not vars(x)
        before = first(x).dequantize()
        assert_close(second(x.mul_(2)).dequantize(), 2 * before)

    on_ranks(work)
