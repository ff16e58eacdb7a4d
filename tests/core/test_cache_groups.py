"""Windows and recurrent state in a real engine. The scheduler's tests cover the bookkeeping."""

import asyncio
import json
import random
from itertools import pairwise
from types import SimpleNamespace

import psutil
import pytest

from core import AsyncLLM, SamplingParams
from core.cli import main
from core.messages import Sampling
from core.ops import Site
from core.platforms.reference import ReferencePlatform
from core.plugins import Registry
from core.settings import EngineSettings
from core.step.cache_group import CacheGroup
from core.step.schedule import Admission, SchedulerOutput
from core.worker.input_builder import InputBuilder
from core.worker.request_table import RequestTable
from core.worker.sites import StepSites
from core_cpu.capture import CallListCapturer
from tests.configs import model_argument
from tests.core.strict_device import Device, Row
from tests.core.test_batching import random_request, stress
from tests.support import checkpoints, hub
from tests.support.checkpoints import random_tokens
from tests.support.deepseek_v4_mtp import V4MTP
from tests.support.mtp import QwenMTP
from tests.support.oracle import assert_no_leak, tiny

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
STARVED = {"num_gpu_blocks_override": 26, "max_num_batched_tokens": 50}
GREEDY = SamplingParams(max_tokens=40, temperature=0, logprobs=1, ignore_eos=True)
FULL = pytest.mark.full

ALWAYS_DRAFT = """
from core.worker.speculation import policy

policy._MARGIN, policy.DraftPolicy._estimate = 0, lambda _, requests, drafts: 0.99**drafts
"""


def alone(folder):
    return tiny(folder, enable_prefix_caching=False, async_scheduling=False)


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        ("qwen3.5", 0),
        pytest.param("deepseek-v4-mtp", 4, marks=FULL),
        pytest.param("gpt-oss", 0, marks=FULL),
        pytest.param("qwen3.5-mtp", 1, marks=FULL),
        pytest.param("nemotron3", 2, marks=FULL),
        pytest.param("gemma4-shared-kv", 3, marks=FULL),
    ],
)
@pytest.mark.usefixtures("always_draft")  # which also undoes what the plugin does to this process
async def test_hits_drafts_preemption_and_a_killed_engine_change_no_bit(
    family, seed, tmp_path, install_plugin
):
    mtp = family.endswith("mtp")
    with_mtp = V4MTP if family.startswith("deepseek") else QwenMTP
    folder = with_mtp(tmp_path).folder if mtp else hub.saved(family)
    rng, solo = random.Random(seed), alone(folder)
    requests = [random_request(rng) for _ in range(24)]
    for _, params in requests[::2]:  # few likely tokens, so that drafts are often right
        params.logit_bias = {7: 9, 8: 9}
    expected = [solo.generate(*request)[0] for request in requests]

    install_plugin("always_draft", ALWAYS_DRAFT)
    others = set(psutil.Process().children())
    drafts = {"method": "mtp", "num_speculative_tokens": 2} if mtp else NGRAM
    options = {"skip_tokenizer_init": True, "max_num_seqs": 8, "log_level": "error"} | STARVED
    async with AsyncLLM(folder, speculative_config=drafts, **options) as llm:

        async def answer(index):
            while llm.stats.finished.total() < index - 7:  # eight at a time
                await asyncio.sleep(0.001)
            parts = [part async for part in llm.generate(*requests[index], priority=index % 3)]
            choices = [choice for part in parts for choice in part.outputs]
            tokens = [token for choice in choices for token in choice.token_ids]
            logprobs = [position for choice in choices for position in choice.logprobs]
            return tokens, logprobs, parts[-1].prompt_logprobs

        async def kill():
            while llm.stats.generated_tokens < 150:
                await asyncio.sleep(0.001)
            (engine,) = set(psutil.Process().children()) - others
            engine.kill()

        *answers, _ = await asyncio.gather(*map(answer, range(len(requests))), kill())
        async with asyncio.timeout(60):  # a last step may still be in flight
            while any(llm.stats.held_pages_by_group.values()):
                await asyncio.sleep(0.01)
        stats = llm.stats

    for got, want in zip(answers, expected, strict=True):
        assert got == (want.outputs[0].token_ids, want.outputs[0].logprobs, want.prompt_logprobs)
    assert stats.restarts == 1
    assert min(stats.cached_tokens, stats.preemptions, stats.accepted_tokens) > 0
    assert stats.drafted_tokens > stats.accepted_tokens


@pytest.mark.parametrize(
    ("family", "overlap"),
    [
        ("nemotron3", True),
        ("mistral", True),
        *(
            pytest.param(family, False, marks=FULL)
            for family in ("qwen3-next", "gemma3", "gemma4-moe")
        ),
    ],
)
@pytest.mark.usefixtures("always_draft")
def test_aborts_and_a_starved_cache(family, overlap, tmp_path):
    only_windows = family == "mistral"
    folder = (
        checkpoints.write(tmp_path, family, sliding_window=40)
        if only_windows
        else hub.saved(family)
    )
    starved = STARVED | {"num_gpu_blocks_override": 14} if only_windows else STARVED
    llm = tiny(folder, speculative_config=NGRAM, async_scheduling=overlap, **starved)
    assert llm.max_model_len > 400  # which is more than Mistral's pages hold
    assert stress(llm, alone(folder), seed=1) > 0
    assert llm._engine.scheduler.preemptions > 0


@pytest.mark.parametrize("family", ["qwen3.5", "gpt-oss"])
def test_later_turns_and_branches_resume_from_checkpoints(family):
    llm, solo = tiny(hub.saved(family)), alone(hub.saved(family))

    def recomputed(old, new_seed):
        prompt = old + random_tokens(90, new_seed)
        (output,) = llm.generate(prompt, GREEDY)
        assert output.outputs == solo.generate(prompt, GREEDY)[0].outputs
        return len(old) - output.num_cached_tokens, prompt + output.outputs[0].token_ids

    _, first_turn = recomputed(random_tokens(105), 1)
    assert recomputed(first_turn, 2)[0] <= 64
    recomputed(first_turn[:117], 3)
    assert recomputed(first_turn[:117], 4)[0] <= 64
    assert_no_leak(llm)


def test_a_capture_that_runs_twice_leaves_the_state_alone(monkeypatch):
    """As a GPU's does. Requests meet a capture only if it is lazy, as the CPU's is."""
    prompts = [random_tokens(9, seed) for seed in range(3)]
    expected = [each.outputs for each in alone(hub.saved("qwen3.5")).generate(prompts, GREEDY)]
    capture = CallListCapturer.capture
    monkeypatch.setattr(
        CallListCapturer, "capture", lambda self, step: (step(), capture(self, step))[1]
    )
    assert [
        each.outputs for each in tiny(hub.saved("qwen3.5")).generate(prompts, GREEDY)
    ] == expected


def reference_site(op, spec):
    site = Site(op, spec)
    site.run = op
    return site


@pytest.mark.parametrize(
    ("start", "count", "verifying"), [(0, 70, False), (31, 1, False), (29, 4, True)]
)
def test_each_group_gets_the_slots_that_the_scheduler_expects(start, count, verifying):
    groups = [CacheGroup(), CacheGroup("window", 9), CacheGroup("state")]
    groups += [CacheGroup("compressed", ratio=ratio) for ratio in (4, 32)]
    pages = [
        [3, 1, 4, 8, 5],
        [9, 2, 6, 7, 3],
        [20, 11, 23, 14, 0, 5, 0, 7],
        [2, 7, 1, 8, 3],
        [6, 4],
    ]
    platform = ReferencePlatform(EngineSettings(speculative_config=NGRAM))
    limits = {"max_requests": 2, "max_model_len": 80, "lookahead": 3, "cache_groups": len(groups)}
    table = RequestTable(platform, stream := platform.stream(), **limits)
    admission = Admission(1, [1] * 70, 70, start, pages, Sampling(1))
    table.update(SchedulerOutput(admissions=[admission]))
    context = SimpleNamespace(platform=platform, site=reference_site)
    sites = StepSites.plan(context, 9, groups, Registry(()))
    builder = InputBuilder(sites, table, platform, stream, groups, 140)
    step = SchedulerOutput([1], [1 if verifying else count])
    if verifying:
        inputs = builder.decode(step, (2, count), graph=False, whole_steps=False)
    else:
        inputs = builder.mixed(step, count + min(count, 64), graph=False)
    inputs.fill()
    batch = inputs.batch

    device, row = Device(groups, 16, 3), Row(admission)
    for number, group in enumerate(groups):
        own, per_page = batch.groups.get(group, batch), max(1, 16 // group.ratio)

        def slot(length, needed=True, number=number, group=group, per_page=per_page):
            place = length and device.place(row, number, group, length, needed)
            if not place or group.kind == "state":
                return place[1] if place else 0
            return place[1] * per_page + place[2] // group.ratio

        lengths = range(start + 1, start + count + 1)
        real, padding = (own.slots[a:b].tolist() for a, b in pairwise(own.query_starts))
        assert real == [slot(n, verifying or n == lengths[-1]) for n in lengths], group
        assert max(padding) < (1 if group.kind == "state" else per_page)  # in the null page
        assert own.context_lens[0] == lengths[-1] // group.ratio
        if group.kind == "state":
            assert own.initial_slots.tolist() == [slot(start), 0]


def test_windows_halve_gpt_oss_120bs_cache_at_32k_tokens(capsys):
    def planned(*flags):
        model = model_argument("gpt-oss-120b")
        options = ["--platform=auto", "--gpu=mi300x", "--context=32768", "--json"]
        assert main(["plan", model, *options, *flags]) == 0
        return json.loads(capsys.readouterr().out)

    windows, none = (
        planned(),
        planned("--hf-overrides", json.dumps({"layer_types": ["full_attention"] * 36})),
    )
    per_request = "cache_bytes_per_request_per_device"
    assert none[per_request] == 36 * 32768 * 2 * 8 * 64 * 2
    assert windows[per_request] <= 0.55 * none[per_request]
    # Also with the whole window pool counted, checkpoints and prefill chunks included.
    assert windows["kv_tokens"] >= none["kv_tokens"] / 0.55
