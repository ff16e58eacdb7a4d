"""Offloading in a real engine, against one that caches nothing."""

import asyncio
import errno
import os
import random
import shutil
import threading

import psutil
import pytest

from core import AsyncLLM, SamplingParams
from core.connectors.offload.disk import DiskTier
from core.errors import StartupError
from tests.core.test_batching import stress
from tests.core.test_cache_groups import NGRAM, STARVED, alone
from tests.lora.adapters import ATTENTION, save_adapter
from tests.support import hub
from tests.support.checkpoints import random_tokens
from tests.support.deepseek_v4_mtp import V4MTP
from tests.support.oracle import assert_no_leak, reference_model, tiny

FULL = pytest.mark.full
GREEDY = SamplingParams(max_tokens=20, temperature=0, logprobs=1, ignore_eos=True)
SMALL = {"num_gpu_blocks_override": 20, "max_num_seqs": 2, "max_model_len": 300}
HOST = {"kv_offloading_size": 0.25}
PROMPT = random_tokens(150)


def counts(llm):
    stats = llm._engine.scheduler.stats.connectors
    return {name.removeprefix("offload_").removesuffix("_total"): n for name, n in stats.items()}


def files(folder):
    return sorted(folder.rglob("*.kv"))


def converse(llm, solo, conversations=5, turns=2):
    """Take turns in rotation, so that each finds its past evicted. Returns the most old tokens
    that a turn recomputed."""
    pasts, recomputed = [[] for _ in range(conversations)], 0
    for turn in range(turns):
        for number, past in enumerate(pasts):
            prompt = past + random_tokens(110, seed=100 * turn + number)
            (got,), (wanted,) = llm.generate(prompt, GREEDY), solo.generate(prompt, GREEDY)
            assert got.outputs == wanted.outputs
            recomputed = max(recomputed, len(past) - got.num_cached_tokens)
            past[:] = prompt + got.outputs[0].token_ids
    return recomputed


@pytest.mark.parametrize(
    ("family", "tier"),
    [
        ("qwen3.5", "host"),
        ("gpt-oss", "disk"),
        *(
            pytest.param(family, tier, marks=FULL)
            for family in ("llama", "nemotron3", "gemma4-shared-kv", "deepseek-v4-mtp")
            for tier in ("host", "disk")
        ),
    ],
)
def test_evicted_conversations_resume_with_the_same_bits(family, tier, tmp_path):
    mtp = family.endswith("mtp")
    folder = V4MTP(tmp_path).folder if mtp else hub.saved(family)
    settings = HOST if tier == "host" else {"kv_offloading_dir": tmp_path / "kv"}
    if mtp:
        settings = settings | {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    with tiny(folder, **SMALL, **settings) as llm:
        assert converse(llm, alone(folder)) <= 48
        assert counts(llm)[f"{tier}_loaded_bytes"] > 0
        assert counts(llm)["loaded_tokens"] > 400
        assert_no_leak(llm)


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(each, marks=FULL) for each in ("qwen3.5", "gpt-oss"))]
)
@pytest.mark.usefixtures("always_draft")
def test_aborts_drafts_and_tiers_that_are_too_small(family, tmp_path):
    folder = hub.saved(family)
    with tiny(folder, **SMALL, **HOST) as probe:
        converse(probe, probe, turns=1)
        gib = counts(probe)["host_bytes"] / 2**30
    tiers = {"kv_offloading_size": gib / 2, "kv_offloading_dir_size": gib}
    llm = tiny(folder, speculative_config=NGRAM, kv_offloading_dir=tmp_path, **tiers, **STARVED)
    assert stress(llm, alone(folder), seed=1) > 0
    llm._engine.finish_steps()
    assert counts(llm)["loaded_tokens"] > 0
    assert 0 < counts(llm)["host_bytes"] <= gib / 2 * 2**30 + 1
    llm.close()
    assert 0 < sum(each.stat().st_size for each in files(tmp_path)) <= gib * 2**30


def test_a_preempted_request_computes_only_its_unfinished_page_again(tiny_llama, monkeypatch):
    prompts = [random_tokens(100, seed) for seed in range(2)]
    params = GREEDY.model_copy(update={"max_tokens": 190})

    def run(**settings):
        llm, computed = tiny(tiny_llama, **SMALL, **settings), []
        scheduler = llm._engine.scheduler

        def schedule(original=scheduler.schedule):
            computed.extend(step.token_counts if (step := original()) else ())
            return step

        monkeypatch.setattr(scheduler, "schedule", schedule)
        outputs = [each.outputs for each in llm.generate(prompts, params)]
        return outputs, sum(computed) - 2 * 289, scheduler.preemptions

    wanted, without, _ = run()
    outputs, recomputed, preemptions = run(**HOST)
    assert outputs == wanted
    assert recomputed <= 16 * preemptions < 100 < without


def test_torch_copies_the_same_bytes_as_numpy(monkeypatch):
    """A GPU's pages are copied with torch."""
    llm = tiny(folder := hub.saved("qwen3.5"), **SMALL, **HOST)
    monkeypatch.setattr("core.worker.cache_pages.CachePages._array", lambda _, tensor: tensor)
    assert converse(llm, alone(folder), conversations=4) <= 48
    assert counts(llm)["host_loaded_bytes"] > 0


def test_sleep_keeps_what_was_offloaded(tiny_llama, written):
    with tiny(tiny_llama, enable_sleep_mode=True, **SMALL, **HOST) as llm:
        for prompt in (PROMPT, *(random_tokens(270, seed) for seed in (1, 2))):
            llm.generate(prompt, GREEDY)
        llm.sleep(2)
        llm.wake_up()
        (output,) = llm.generate(PROMPT, GREEDY)
    assert (output.num_cached_tokens, output.outputs) == (144, written[1])


def test_the_host_is_not_written_while_everything_fits(tiny_llama):
    llm = tiny(tiny_llama, **HOST)
    converse(llm, llm, conversations=2)
    assert counts(llm)["host_stored_bytes"] == 0


@pytest.fixture(scope="module")
def written(tiny_llama, tmp_path_factory):
    """A disk tier that an engine has left, and that engine's answer to the prompt in it."""
    folder = tmp_path_factory.mktemp("kv")
    with tiny(tiny_llama, kv_offloading_dir=folder) as llm:
        (output,) = llm.generate(PROMPT, GREEDY)
    return folder, output.outputs


@pytest.fixture
def warm(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "kv")


def test_a_new_engine_resumes_from_disk_if_the_salt_is_the_same(
    tiny_llama, written, warm, tmp_path
):
    moved = shutil.copytree(tiny_llama, tmp_path / "moved")
    llm = tiny(moved, kv_offloading_dir=warm, **SMALL)
    (salted,) = llm.generate({"prompt_token_ids": PROMPT, "cache_salt": "other"}, GREEDY)
    (output,) = llm.generate(PROMPT, GREEDY)
    assert (salted.num_cached_tokens, output.num_cached_tokens) == (0, 144)
    assert output.outputs == written[1]
    assert {each.stat().st_mode & 0o777 for each in files(warm)} == {0o600}


def test_a_damaged_page_is_recomputed_and_written_again(tiny_llama, written, warm):
    victim = sorted(files(warm), key=lambda each: -each.stat().st_mtime_ns)[4]  # the fifth page
    good = victim.read_bytes()
    victim.write_bytes(good[:-9] + bytes([good[-9] ^ 1]) + good[-8:])
    with tiny(tiny_llama, kv_offloading_dir=warm) as llm:
        (output,) = llm.generate(PROMPT, GREEDY)
        assert counts(llm)["failed_loads"] == 1
        assert_no_leak(llm)
    assert (output.num_cached_tokens, output.outputs) == (64, written[1])
    assert victim.read_bytes() == good


def test_a_disk_that_hangs_holds_up_no_other_request(tiny_llama, written, warm, monkeypatch):
    llm, release = tiny(tiny_llama, kv_offloading_dir=warm, step_timeout=2), threading.Event()
    monkeypatch.setattr(DiskTier, "read", lambda *_: not release.wait())
    states = [llm._input_processor.accept(each, GREEDY, 0)[0] for each in (PROMPT, [5, 6])]
    owners = {each.requests[0].id: each for each in states}
    llm._engine.add(each.requests[0] for each in states)
    order = []
    while llm._engine.busy:
        for update in llm._engine.step():
            owners[update.id].apply(update)
            order.append(owners[update.id])
    release.set()
    assert order[0] is states[1]
    assert states[0].take().outputs == written[1]
    assert_no_leak(llm)


def test_an_adapter_loads_without_waiting_for_pages_and_sleep_waits_for_them(
    tiny_llama, tmp_path, monkeypatch
):
    """No step runs while a command waits, so a slow load would stop every stream."""
    adapter = save_adapter(reference_model(tiny_llama), tmp_path, target_modules=ATTENTION)
    with tiny(tiny_llama, enable_lora=True, enable_sleep_mode=True, **SMALL, **HOST) as llm:
        for prompt in (PROMPT, *(random_tokens(270, seed) for seed in (1, 2))):
            llm.generate(prompt, GREEDY)
        engine, release = llm._engine, threading.Event()
        monkeypatch.setattr("core.worker.cache_pages.CachePages.write", lambda *_: release.wait(10))
        (request,) = llm._input_processor.accept(PROMPT, GREEDY, 0)[0].requests
        engine.add([request])
        engine.step()
        llm._adapters.add(adapter)
        assert engine.connectors.manager.loading
        engine.abort([request.id])
        release.set()
        llm.sleep(1)
        assert not engine.connectors.manager.loading


def test_a_full_disk_costs_only_the_cache(tiny_llama, written, tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with tiny(tiny_llama, kv_offloading_dir=tmp_path) as llm:
        monkeypatch.setattr(DiskTier, "write", fail)
        for _ in range(2):
            assert llm.generate(PROMPT, GREEDY)[0].outputs == written[1]
    assert caplog.text.count("No space left on device") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_offloading_size": 100_000}, "its unit is GiB"),
        ({"kv_offloading_size": 1e-9}, "one page of the full cache group"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "extends the prefix cache"),
        ({"kv_offloading_dir_size": 8}, "is for a --kv-offloading-dir"),
        ({"kv_offloading_dir": __file__}, "as --kv-offloading-dir: Not a directory"),
    ],
)
def test_refusals(tiny_llama, settings, message):
    with pytest.raises(StartupError, match=message):
        tiny(tiny_llama, **settings)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("llama", {}),
        pytest.param("qwen3.5", {"tensor_parallel_size": 2}, marks=FULL),
        pytest.param("qwen3.5", {"pipeline_parallel_size": 2}, marks=FULL),
        pytest.param("llama", {"data_parallel_size": 2}, marks=FULL),
        pytest.param("gpt-oss", {"data_parallel_size": 2, "enable_dp_attention": True}, marks=FULL),
    ],
    ids=str,
)
async def test_ranks_resume_from_the_host_and_after_a_crash_from_disk(family, ranks, tmp_path):
    others, rng = set(psutil.Process().children()), random.Random(0)
    prompts = [random_tokens(200, seed) for seed in range(6)]
    options = {"skip_tokenizer_init": True, "log_level": "error"} | SMALL | HOST | ranks
    async with AsyncLLM(hub.saved(family), kv_offloading_dir=tmp_path, **options) as llm:

        async def answer(prompt):
            parts = [part async for part in llm.generate(prompt, GREEDY)]
            logprobs = [each for part in parts for each in part.outputs[0].logprobs]
            return logprobs, parts[-1].num_cached_tokens

        async def repeat():
            order = rng.sample(range(len(prompts)), len(prompts))
            answers = await asyncio.gather(*(answer(prompts[each]) for each in order))
            assert [logprobs for logprobs, _ in answers] == [computed[each] for each in order]
            return [cached for _, cached in answers]

        computed = [logprobs for logprobs, _ in await asyncio.gather(*map(answer, prompts))]
        await repeat()
        assert min(await repeat()) >= 176
        assert llm.stats.connectors["offload_host_loaded_bytes_total"] > 0
        for process in set(psutil.Process().children()) - others:
            process.kill()
        assert min(await repeat()) >= 176
        assert llm.stats.restarts
        assert llm.stats.connectors["offload_disk_loaded_bytes_total"] > 0
