"""DeepSeek V4 against transformers: its published files, cache, drafts and real sizes."""

import json

import pytest
import torch

from core import SamplingParams
from core.cli import main
from core.errors import StartupError
from core.testing import check_model
from core.testing.checkpoints import seeded_model
from tests.configs import SHAPES, model_argument
from tests.core.test_batching import stress
from tests.support import hub
from tests.support.checkpoints import random_tokens
from tests.support.deepseek_v4 import DISTRIBUTIONS, SMALL, WIDE, publish
from tests.support.deepseek_v4_mtp import V4MTP
from tests.support.families import LIMIT
from tests.support.mtp import MTP, watching_drafts
from tests.support.oracle import assert_no_leak, errors, tiny

FULL = pytest.mark.full
V4 = "deepseek-v4"
GREEDY = SamplingParams(max_tokens=20, temperature=0, logprobs=1, ignore_eos=True)


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    return V4MTP(tmp_path_factory.mktemp("mtp"))


@pytest.mark.parametrize(
    ("chunk", "block_size"),
    [(99, 16), *(pytest.param(*each, marks=FULL) for each in ((7, 2), (127, 128), (300, 256)))],
)
def test_deepseeks_names_through_chunks_that_end_inside_a_group(tmp_path, chunk, block_size):
    """Decoding then completes the third entry of 128 tokens."""
    folder = publish(tmp_path, hub.weights(V4), SMALL)
    settings = {"max_num_batched_tokens": chunk, "block_size": block_size, "prompt_tokens": 375}
    print(check_model(folder, reference=hub.oracle(V4), tolerance=LIMIT, **settings))


@pytest.mark.parametrize(
    ("experts", "platform"),
    [("fp4", "cpu"), ("fp8", "cpu"), pytest.param("fp4", "reference", marks=FULL)],
)
def test_the_published_formats_match_their_dequantised_weights(tmp_path, experts, platform):
    model = seeded_model("deepseek_v4", WIDE, DISTRIBUTIONS, 1 / 16).eval()
    folder = publish(tmp_path, model.state_dict(), WIDE, experts)
    print(check_model(folder, reference=model, tolerance=LIMIT, platform=platform))


def test_a_prefix_hit_may_end_anywhere_in_a_group_and_changes_no_bit():
    llm = tiny(hub.saved(V4), max_num_batched_tokens=61)
    solo = tiny(hub.saved(V4), enable_prefix_caching=False, enforce_eager=True)
    hits = set()
    for length in range(130, 258, 16):  # each prompt's checkpoint is 16 to 31 tokens from its end
        stem = random_tokens(length, seed=length)
        llm.generate(stem, SamplingParams(max_tokens=1))
        prompt = stem[:-10] + random_tokens(280 - length)
        (output,) = llm.generate(prompt, GREEDY)
        assert output.outputs == solo.generate(prompt, GREEDY)[0].outputs
        hits.add(output.num_cached_tokens)
    assert {hit % 128 for hit in hits - {0}} == set(range(0, 128, 16))
    assert_no_leak(llm)


def test_an_fp8_cache_halves_every_paged_group_and_stays_close():
    def page_bytes(llm):
        layers = llm._engine.model_runner.graph_runner.model.modules()
        caches = (each.cache.tensors for each in layers if hasattr(each, "cache"))
        return sum(t[0].nbytes for cache in caches for name, t in cache.items() if name != "state")

    wide, narrow = (tiny(hub.saved(V4), kv_cache_dtype=each) for each in ("float16", "fp8"))
    assert page_bytes(wide) == 2 * page_bytes(narrow)
    error = errors(narrow, hub.oracle(V4), random_tokens(400), decode=10)
    print(f"{error[:128].mean():.3f} in the window, {error[300:].mean():.3f} past 300 tokens")
    assert 1e-3 < error[300:].mean() < 1.5 * error[:128].mean() < 0.3


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=FULL)])
@pytest.mark.usefixtures("always_draft")
def test_drafts_match_transformers_layers_past_the_window_and_a_prefix_hit(mtp, platform):
    settings = {"platform": platform, "dtype": "float32", "max_num_batched_tokens": 50}
    llm = tiny(mtp.folder, speculative_config=MTP, **settings)
    params = SamplingParams(max_tokens=24, temperature=0, frequency_penalty=1, ignore_eos=True)
    with watching_drafts() as drafts:
        outputs = [llm.generate([*random_tokens(118), last], params)[0] for last in (5, 6)]
    assert [output.num_cached_tokens for output in outputs] == [0, 96]
    rate = sum(o.num_accepted_tokens for o in outputs) / sum(o.num_drafted_tokens for o in outputs)
    found = mtp.draft_errors(drafts, outputs, every=2)
    print(f"accepted {rate:.0%}, largest error {max(map(max, found.values())):.1e}")
    assert 0.2 < rate < 0.9
    assert found.keys() == {0, 1, 2}
    assert all(len(each) > 5 and max(each) < 5e-5 for each in found.values())


@pytest.mark.usefixtures("always_draft")
def test_drafts_aborts_and_a_starved_cache_change_no_bit(mtp, caplog):
    solo = tiny(mtp.folder, enable_prefix_caching=False)
    assert "no use for" not in caplog.text
    starved = {"num_gpu_blocks_override": 26, "max_num_batched_tokens": 50}
    llm = tiny(mtp.folder, speculative_config=MTP, **starved)
    assert stress(llm, solo, seed=0) > 0
    assert llm._engine.scheduler.preemptions > 0


def test_what_cannot_be_served_is_refused(mtp, tmp_path):
    with pytest.raises(StartupError, match=r"has no mtp\.0.*ngram"):
        tiny(mtp.plain, speculative_config=MTP)
    with pytest.raises(StartupError, match="hidden_act 'gelu'; n_shared_experts 2"):
        tiny(mtp.plain, hf_overrides={"hidden_act": "gelu", "n_shared_experts": 2})
    with pytest.raises(StartupError, match="--block-size must divide 128"):
        tiny(mtp.plain, block_size=48)
    tensors = hub.weights(V4)
    tensors["model.layers.0.mlp.gate.tid2eid"][7, 1] = 8
    with pytest.raises(StartupError, match="tid2eid should hold integers from 0 to 7"):
        tiny(publish(tmp_path, tensors, SMALL))


def test_dummy_weights_run_in_the_published_formats(tmp_path):
    publish(tmp_path, {}, WIDE, "fp4")
    with tiny(tmp_path, load_format="dummy", speculative_config=MTP) as llm:
        (output,) = llm.generate(random_tokens(140), GREEDY)
    assert torch.tensor(output.outputs[0].cumulative_logprob).isfinite()


@pytest.mark.parametrize(
    ("model", "billions", "gigabytes"),
    [("deepseek-v4-flash", 284, 160), pytest.param("deepseek-v4-pro", 1573, 865, marks=FULL)],
)
def test_the_real_sizes(capsys, model, billions, gigabytes):
    """Published counts leave the MTP layer out, and the files' sizes include it."""
    flags = ["--platform=auto", "--gpu=mi300x", "--json", "--context=1048576"]
    main(["plan", model_argument(model), *flags, "--speculative-config", json.dumps(MTP)])
    report = json.loads(capsys.readouterr().out)
    assert report["parameters"] == pytest.approx(billions * 1e9, rel=0.002)
    assert report["weight_bytes_per_device"] == pytest.approx(gigabytes * 1e9, rel=0.02)

    ratios = SHAPES[model]["compress_ratios"]
    implied = 2 * (ratios.count(4) * (512 + 128) / 4 + ratios.count(128) * 512 / 128)
    assert report["kv_bytes_per_token_per_device"] == implied
    assert report["cache_bytes_per_request_per_device"] / 1048576 < 1.01 * implied
    if report["fits"]:
        (group,) = (each for each in report["cache_groups"] if each["name"] == "compressed-4")
        assert report["kv_tokens"] == 16 * group["pages"]
