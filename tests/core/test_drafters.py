"""Drafters with a checkpoint: a smaller model, EAGLE-3 and DFlash, and the hook that adds them."""

import json
import random
import shutil

import pytest
from tokenizers import Tokenizer, models

from core import LLM, SamplingParams, StructuredOutputsParams
from core.errors import StartupError
from core.loading.model import PlannedModel
from core.worker.graph_set import GraphSet
from core.worker.input_builder import InputBuilder
from core.worker.speculation.draft_model import DraftModelDrafter
from core.worker.speculation.policy import DraftPolicy
from tests.core.test_batching import stress
from tests.core.test_cache_groups import ALWAYS_DRAFT
from tests.core.test_whole_steps import LIMITS, whole_steps  # noqa: F401
from tests.parallel.test_fused_all_reduce import FUSED, PLAIN
from tests.support import checkpoints, drafters, hub
from tests.support import quantized as q
from tests.support.checkpoints import random_tokens
from tests.support.drafters import DRAFTS, GREEDY, PROMPTS, acceptance, drafter, drafting
from tests.support.mtp import watching_drafts
from tests.support.oracle import assert_no_leak, tiny

FULL = pytest.mark.full
LIMIT = 1e-4


def full(*names):
    return [pytest.param(name, marks=FULL) for name in names]


def answers(outputs):
    return [each.outputs for each in outputs]


def check_drafts(oracle, llm, prompts=PROMPTS, params=GREEDY, every=2):
    """Generate, and compare the logits of the drafts with the oracle's."""
    with watching_drafts() as seen:
        outputs = llm.generate(prompts, params)
    errors = oracle.draft_errors(seen, outputs, every)
    worst = max(map(max, errors.values()))
    print(f"accepted {acceptance(outputs):.0%}, largest error {worst:.1e}")
    assert errors.keys() == set(range(DRAFTS))
    assert worst < LIMIT
    assert_no_leak(llm)
    return outputs


@pytest.mark.parametrize(
    "name",
    [
        *("eagle3", "eagle3 speculators", "dflash", "dflash speculators", "copy of llama"),
        *full("eagle3.1", "eagle3 of two layers", "dflash from its anchor"),
        *full("copy of qwen3.5", "copy of mistral", "copy of deepseek-v3", "copy of gpt2"),
    ],
)
@pytest.mark.usefixtures("always_draft")
def test_drafts_match_and_the_output_is_unchanged(name, caplog):
    oracle = drafter(name)
    outputs = check_drafts(oracle, drafting(oracle), every=4)
    assert 0.3 <= acceptance(outputs) <= 0.9
    assert answers(outputs) == answers(oracle.target.outputs)
    assert not [each for each in caplog.records if each.name.startswith("core")]


@FULL
@pytest.mark.parametrize("name", ["eagle3", "dflash speculators", "copy of llama"])
@pytest.mark.usefixtures("always_draft")
def test_on_the_reference_ops(name):
    check_drafts(drafter(name), drafting(drafter(name), platform="reference"))


@FULL
@pytest.mark.trials
@pytest.mark.usefixtures("always_draft")
def test_the_cpu_attention_passes_its_trial_for_blocks():
    oracle = drafter("dflash from its anchor")
    check_drafts(oracle, drafting(oracle, strict_kernels=True))


@FULL
@pytest.mark.parametrize(
    "family", ["gpt-oss", "gemma3", "gemma4-shared-kv", "nemotron3", "deepseek-v3", "cohere"]
)
@pytest.mark.usefixtures("always_draft")
def test_the_states_of_each_family_are_those_of_transformers(family, tmp_path):
    oracle = drafters.train(
        drafters.Eagle3, family, tmp_path / "d", True, depths=[0, 1], **drafters.OWN
    )
    assert answers(check_drafts(oracle, drafting(oracle))) == answers(oracle.target.outputs)


@FULL
@pytest.mark.usefixtures("always_draft")
def test_the_comparison_catches_the_outputs_of_layers_in_place_of_their_inputs(tmp_path):
    oracle = drafter("eagle3")
    later = edited(oracle.folder, tmp_path, eagle_aux_hidden_state_layer_ids=[3, 5, 6])
    with pytest.raises(AssertionError, match=f"< {LIMIT}"):
        check_drafts(oracle, drafting(oracle, {"model": str(later)}))


@pytest.mark.parametrize("padding", [19, *full(-40)])
@pytest.mark.usefixtures("always_draft")
def test_a_draft_model_may_pad_its_vocabulary_differently(tmp_path, padding):
    oracle = drafters.NoisyCopy(drafters.target("llama"), tmp_path, padding=padding)
    assert answers(check_drafts(oracle, drafting(oracle))) == answers(oracle.target.outputs)


def crowd(count):
    """Requests that share prefixes, and end at different times."""
    prefixes = [random_tokens(50, seed) for seed in range(2)]
    prompts = [prefixes[n % 2] + random_tokens(1 + n, n) for n in range(count)]
    few_tokens = {"logit_bias": {7: 9, 8: 9}, "ignore_eos": True}
    return prompts, [
        SamplingParams(max_tokens=12 + 5 * n, seed=n, **few_tokens) for n in range(count)
    ]


@pytest.mark.parametrize(
    "name", ["dflash", *full("eagle3", "dflash speculators", "copy of qwen3.5")]
)
@pytest.mark.usefixtures("always_draft")
def test_drafts_are_right_after_prefix_hits_and_preemptions(name):
    oracle = drafter(name)
    llm = drafting(oracle, num_gpu_blocks_override=14, max_model_len=128)
    outputs = check_drafts(oracle, llm, *crowd(6), every=11)
    assert sum(each.num_cached_tokens for each in outputs) > 0
    assert llm._engine.scheduler.preemptions > 0


@pytest.mark.parametrize("overlap", [True, *full(False)])
def test_a_draft_model_that_sits_steps_out_catches_up_exactly(monkeypatch, overlap):
    rng, spans, passes = random.Random(0), InputBuilder.spans, []
    paying = (pays for _ in range(9999) for pays in [rng.random() < 0.6] * 10)
    monkeypatch.setattr(DraftPolicy, "_best", lambda *_: (DRAFTS, 99.0 * next(paying)))
    monkeypatch.setattr(InputBuilder, "spans", lambda *call: passes.append(call) or spans(*call))
    oracle, requests = drafter("copy of llama"), crowd(8)
    llm = drafting(oracle, num_gpu_blocks_override=18, max_model_len=128, async_scheduling=overlap)
    for _ in range(2):  # the second round hits pages that the draft model may never have filled
        outputs = check_drafts(oracle, llm, *requests, every=5)
        assert answers(outputs) == answers(oracle.target.llm.generate(*requests))
    assert len(passes) > 10
    assert llm._engine.scheduler.preemptions > 0


def test_a_draft_model_is_idle_in_a_large_batch_and_resumes_after_it(tmp_path, monkeypatch):
    small = checkpoints.write(tmp_path, "llama", num_hidden_layers=1, hidden_size=32)
    batches, propose = [], DraftModelDrafter.propose

    def counting(self, step, count):
        batches.append(len(step.rows))
        propose(self, step, count)

    monkeypatch.setattr(DraftModelDrafter, "propose", counting)
    config = {"model": str(small), "num_speculative_tokens": 4}
    llm = tiny(drafters.target("deep").folder, speculative_config=config, max_num_seqs=32)
    batches.clear()
    params = [SamplingParams(max_tokens=n, ignore_eos=True) for n in [60] + [10] * 31]
    longest, *others = llm.generate([random_tokens(4, n) for n in range(32)], params)
    assert set(batches) == {1}
    assert longest.num_drafted_tokens > 0 == sum(each.num_drafted_tokens for each in others)


@pytest.mark.parametrize(
    "name", ["copy of llama", *full("eagle3", "eagle3 speculators", "dflash speculators")]
)
@pytest.mark.usefixtures("always_draft")
def test_arrivals_aborts_processors_and_preemption_change_no_bit(name):
    oracle = drafter(name)
    llm = drafting(oracle, num_gpu_blocks_override=26, max_num_batched_tokens=40, max_model_len=400)
    assert stress(llm, oracle.target.llm, seed=3) > 0
    assert llm._engine.scheduler.preemptions > 0


@pytest.mark.parametrize("name", ["dflash", *full("eagle3", "copy of gpt2")])
@pytest.mark.usefixtures("always_draft")
def test_drafting_up_to_the_last_position(name):
    oracle, params = drafter(name), SamplingParams(max_tokens=None, seed=0, ignore_eos=True)
    prompts = [random_tokens(500), [7]], [params, params.model_copy(update={"max_tokens": 5})]
    got = drafting(oracle, max_num_batched_tokens=256).generate(*prompts)
    assert answers(got) == answers(oracle.target.llm.generate(*prompts))


@pytest.mark.parametrize(
    "name", ["dflash", *full("eagle3", "eagle3 speculators", "copy of llama", "copy of qwen3.5")]
)
@pytest.mark.usefixtures("whole_steps", "always_draft")
def test_graphs_of_whole_steps_draft_as_eager_steps_do(name, monkeypatch):
    oracle, run, replayed = drafter(name), GraphSet.run, set()
    want = drafting(oracle, enforce_eager=True, **LIMITS).generate(PROMPTS, GREEDY)
    llm = drafting(oracle, **LIMITS)

    def replay_only(graphs, shape, *functions):
        assert shape is None or shape in graphs
        replayed.add((graphs._name, shape))
        return run(graphs, shape, *functions)

    monkeypatch.setattr(GraphSet, "run", replay_only)
    got = llm.generate(PROMPTS, GREEDY)
    assert answers(got) == answers(want)
    assert acceptance(got) == acceptance(want)
    assert {("drafting", (2, DRAFTS, plain)) for plain in (True, False)} <= replayed


@pytest.mark.parametrize("name", ["eagle3", *full("dflash", "copy of llama")])
@pytest.mark.usefixtures("always_draft")
def test_a_drafter_is_quantised_apart_from_its_target(name):
    oracle = drafter(name)
    llm = drafting(oracle, {"quantization": "fp8"})
    with watching_drafts() as seen:
        outputs = llm.generate(PROMPTS, GREEDY)
    assert answers(outputs) == answers(oracle.target.outputs)
    assert acceptance(outputs) > 0.25
    assert min(map(min, oracle.draft_errors(seen, outputs, every=10).values())) > 10 * LIMIT


@FULL
@pytest.mark.parametrize("name", ["dflash", "eagle3 speculators"])
@pytest.mark.usefixtures("always_draft")
def test_a_quantised_checkpoint_drafts_as_its_dequantised_weights_do(name, tmp_path):
    oracle, plain = drafter(name), shutil.copytree(drafter(name).folder, tmp_path / "plain")
    (plain / "generation_config.json").write_text("{}")
    drafts = []
    for folder in q.convert(plain, tmp_path, q.BLOCK_FP8, lambda _: q.block_fp8):
        llm = drafting(oracle, {"model": str(folder)})
        with watching_drafts() as seen:
            llm.generate(PROMPTS, GREEDY)
        drafts.append(seen)
    assert len(drafts[0]) > 30
    assert max((a[2] - b[2]).abs().max() for a, b in zip(*drafts, strict=True)) < LIMIT


TP = {"tensor_parallel_size": 2}


@FULL
@pytest.mark.parametrize(
    ("name", "layout", "plugin"),
    [
        ("eagle3", TP | {"kernel": {FUSED: "plain"}}, PLAIN),
        ("dflash", TP, ""),
        ("copy of llama", TP, ""),
        ("copy of llama", {"pipeline_parallel_size": 2}, ""),
        ("copy of deepseek-v3", TP | {"enable_dp_attention": True}, ""),
    ],
    ids=["eagle3-fused-sums", "dflash", "draft-model", "pipeline", "dp-attention"],
)
@pytest.mark.usefixtures("always_draft")  # which undoes what the plugin does to this process
def test_several_ranks_draft_as_one_does(install_plugin, name, layout, plugin):
    oracle = drafter(name)
    want = drafting(oracle).generate(PROMPTS, GREEDY)
    install_plugin("always_draft", ALWAYS_DRAFT + plugin)
    with drafting(oracle, **layout) as llm:
        got = llm.generate(PROMPTS, GREEDY)
    assert [o.outputs[0].token_ids for o in got] == [o.outputs[0].token_ids for o in want]
    assert acceptance(got) == pytest.approx(acceptance(want), abs=0.1)


@FULL
@pytest.mark.usefixtures("always_draft")
def test_a_real_model_drafts_for_itself_quantised_and_under_a_grammar():
    config = {"model": checkpoints.SMOL, "quantization": "int8", "num_speculative_tokens": 4}
    chat = [{"role": "user", "content": "Name three rivers."}]
    grammar = StructuredOutputsParams(regex=r"[A-Za-z ,]+\.")
    params = [
        SamplingParams(max_tokens=24, seed=1, temperature=0.8, logprobs=1, ignore_eos=True),
        SamplingParams(max_tokens=16, temperature=0, structured_outputs=grammar),
    ]
    results = []
    for each in (config, None):
        with LLM(checkpoints.SMOL, speculative_config=each, max_model_len=256) as llm:
            results.append(llm.chat([chat, chat], params))
    assert answers(results[0]) == answers(results[1])
    assert acceptance(results[0][:1]) > 0.6  # drafts are made without the other's grammar


REPEATER = """
import torch
from core.plugins import DrafterEntry, hookimpl
from core.speculation import Drafter

CORE_API = 2

@hookimpl
def core_drafters():
    yield DrafterEntry("repeat", "repeater:Repeater")

class Repeater(Drafter):
    def propose(self, step, count):
        newest = step.history[step.rows, step.newest]
        step.write(newest[:, None].repeat(1, count), torch.full_like(newest, count))
"""


def test_a_plugin_adds_a_method(install_plugin):
    install_plugin("repeater", REPEATER)
    target, config = drafters.target("llama"), {"method": "repeat", "num_speculative_tokens": 2}
    params = SamplingParams(max_tokens=40, seed=0, logit_bias={7: 30, 8: 28}, logprobs=1)
    outputs = tiny(target.folder, dtype="float32", speculative_config=config).generate([5], params)
    assert answers(outputs) == answers(target.llm.generate([5], params))
    assert 0 < acceptance(outputs) < 1


@pytest.fixture
def nothing_loads(monkeypatch):
    """Call it once the checkpoints are made."""
    return lambda: monkeypatch.setattr(PlannedModel, "load", lambda *_: pytest.fail("it loaded"))


def edited(source, root, **changes):
    folder = shutil.copytree(source, root / "edited")
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("name", "changes", "asked", "message"),
    [
        ("eagle3", {"hidden_size": 64}, {}, "hidden size of 64, and the target's is 96"),
        ("eagle3", {"vocab_size": 999}, {}, "vocabulary of 999, and the target's is 301"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, {}, "the target has 8"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2]}, {}, "fc.weight"),
        ("eagle3", {"draft_vocab_size": 0}, {}, "draft_vocab_size is not within"),
        ("eagle3", {"parallel_drafting": True}, {}, "parallel_drafting is not supported"),
        ("eagle3", {"num_attention_heads": 0}, {}, "config.json is not valid"),
        ("eagle3", {}, {"method": "dflash"}, 'checkpoint for "method": "eagle3"'),
        ("eagle3", {}, {"method": "draft_model"}, 'checkpoint for "method": "eagle3"'),
        ("dflash", {"num_target_layers": 36}, {}, "depth of 36, and the target's is 8"),
        ("dflash", {"dflash_config": {}}, {}, "not valid.*target_layer_ids"),
        ("dflash", {}, {"num_speculative_tokens": 8}, "num_speculative_tokens to at most 7"),
        ("dflash", {"architectures": ["DSparkDraftModel"]}, {}, "does not run this kind"),
        ("copy of llama", {}, {"method": "eagle3"}, 'use "method": "draft_model"'),
        ("copy of llama", {"vocab_size": 5000}, {}, "5000 tokens, and the target 301"),
        ("copy of llama", {"architectures": ["Olmo2ForCausalLM"]}, {}, "has no native class"),
        ("copy of llama", {"intermediate_size": 64}, {}, "gate_proj"),
    ],
)
def test_an_unsuitable_drafter_is_refused_before_loading(
    tmp_path, nothing_loads, name, changes, asked, message
):
    oracle = drafter(name)
    nothing_loads()
    with pytest.raises(StartupError, match=f"(?s)--speculative-config.*{message}"):
        drafting(oracle, asked | {"model": str(edited(oracle.folder, tmp_path, **changes))})


def test_other_refusals_before_loading(tmp_path, nothing_loads):
    eagle, small = drafter("eagle3"), drafter("copy of llama")
    short = checkpoints.write(tmp_path / "short", "gpt2", n_positions=64)
    pair = [shutil.copytree(small.folder, tmp_path / name) for name in "ab"]
    for folder, words in zip(pair, ("xyz", "xzy"), strict=True):
        vocabulary = {word: index for index, word in enumerate(words)}
        Tokenizer(models.WordLevel(vocabulary, "x")).save(str(folder / "tokenizer.json"))
    nothing_loads()
    for folder, config, settings, message in (
        (eagle.folder, None, {}, "is a drafter.*--speculative-config"),
        (eagle.target.folder, eagle.config(), {"model_impl": "transformers"}, "fallback has none"),
        (small.folder, small.config(model=str(short)), {}, "Use --max-model-len 64"),
        (small.folder, small.config(model=str(tmp_path / "none")), {}, "cannot draft with"),
        (pair[0], small.config(model=str(pair[1])), {"skip_tokenizer_init": False}, "id 1 is 'z'"),
    ):
        with pytest.raises(StartupError, match=message):
            tiny(folder, speculative_config=config, **settings)


@FULL
def test_targets_whose_states_cannot_be_read(tmp_path):
    eagle = drafter("eagle3")
    with pytest.raises(StartupError, match="-pp puts on other devices"):
        drafting(eagle, pipeline_parallel_size=2)
    streams = hub.saved("deepseek-v4")
    width = json.loads((streams / "config.json").read_text())["hidden_size"]
    fitting = edited(
        eagle.folder, tmp_path, hidden_size=width, eagle_aux_hidden_state_layer_ids=[1]
    )
    with pytest.raises(StartupError, match="this target has several"):
        tiny(streams, speculative_config=eagle.config(model=str(fitting)))
