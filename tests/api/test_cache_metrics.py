"""The cache gauges of models that have several cache groups."""

import asyncio
from contextlib import aclosing

import pytest

from core import AsyncLLM, SamplingParams, Stats
from core_api.metrics import Metrics
from core_api.service import Service
from core_api.settings import ServeSettings
from tests.support import hub


@pytest.mark.parametrize(
    ("held", "usage"),
    [
        ({"full": 2, "window-24": 7, "compressed-4": 1}, 0.7),
        ({"full": 2, "state": 9}, 0.2),
        ({"state": 9}, 0.9),
        ({}, 0),
    ],
)
def test_usage_is_that_of_the_fullest_group_that_can_run_out(held, usage):
    stats = Stats(pages_by_group=dict.fromkeys(held, 10), held_pages_by_group=held)
    assert stats.cache_usage == usage


@pytest.mark.parametrize(
    ("family", "bounded", "replicas"),
    [("gpt-oss", "window-24", 1), pytest.param("qwen3.5", "state", 2, marks=pytest.mark.full)],
)
async def test_each_group_is_reported_while_a_request_runs_and_after(family, bounded, replicas):
    options = {"skip_tokenizer_init": True, "max_num_seqs": 2, "num_gpu_blocks_override": 40}
    async with AsyncLLM(hub.saved(family), data_parallel_size=replicas, **options) as llm:
        metrics = Metrics(Service(llm, ServeSettings.create(), None))

        def scrape():
            samples = [sample for metric in metrics.collect() for sample in metric.samples]
            assert {each.labels["engine"] for each in samples} == {*map(str, range(replicas))}
            samples = [each for each in samples if each.labels["engine"] == "0"]
            pages, held = (
                {each.labels["group"]: each.value for each in samples if each.name == name}
                for name in ("core:cache_pages", "core:cache_held_pages")
            )
            (usage,) = (each.value for each in samples if each.name == "vllm:kv_cache_usage_perc")
            return pages, held, usage

        idle = pages, held, usage = scrape()
        assert (pages["full"], held, usage) == (40, {"full": 0, bounded: 0}, 0)

        params = SamplingParams(max_tokens=300, ignore_eos=True)
        async with aclosing(llm.generate([5] * 160, params)) as stream:
            for _ in range(3):  # by which time the prefill's older window pages are released
                await anext(stream)
            _, held, usage = scrape()
        assert held["full"] > 160 // 16 > held[bounded] > 0
        counted = ["full"] if bounded == "state" else pages
        assert usage == max(held[group] / pages[group] for group in counted)

        async with asyncio.timeout(60):
            while scrape() != idle:
                await asyncio.sleep(0.01)
