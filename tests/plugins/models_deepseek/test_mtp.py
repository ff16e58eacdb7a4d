"""DeepSeek's MTP drafts against an implementation made of transformers' own layers."""

import pytest

from core import SamplingParams
from core.errors import StartupError
from tests.core.test_batching import stress
from tests.support import checkpoints
from tests.support.mtp import MTP, DeepseekMTP, watching_drafts
from tests.support.oracle import assert_no_leak, tiny


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    return DeepseekMTP(tmp_path_factory.mktemp("mtp"))


@pytest.mark.parametrize("platform", ["cpu", pytest.param("reference", marks=pytest.mark.full)])
@pytest.mark.usefixtures("always_draft")
def test_drafts_with_overlap_a_prefix_hit_and_preemption(mtp, platform):
    llm = tiny(
        mtp.folder,
        platform=platform,
        dtype="float32",
        speculative_config=MTP,
        num_gpu_blocks_override=9,
        max_num_batched_tokens=24,
    )
    stem = checkpoints.random_tokens(40)
    # The third shares two whole pages, but not the token that the second page's last entry saw.
    prompts = [[*stem, 5], [*stem, 6], [*stem[:32], 7, 8]]
    params = SamplingParams(max_tokens=45, temperature=0, frequency_penalty=1, ignore_eos=True)
    with watching_drafts() as drafts:
        outputs = llm.generate(prompts, params)

    assert [output.num_cached_tokens for output in outputs] == [0, 32, 16]
    assert llm._engine.scheduler.preemptions > 0
    assert_no_leak(llm)
    rate = sum(o.num_accepted_tokens for o in outputs) / sum(o.num_drafted_tokens for o in outputs)
    errors = mtp.draft_errors(drafts, outputs)
    print(f"accepted {rate:.0%}, largest error {max(map(max, errors.values())):.1e}")
    assert 0.3 < rate < 0.9
    assert errors.keys() == {0, 1, 2}
    assert all(len(each) > 30 and max(each) < 5e-5 for each in errors.values())


@pytest.mark.usefixtures("always_draft")
def test_greedy_and_seeded_output_is_unchanged(mtp, caplog):
    solo = tiny(mtp.folder, enable_prefix_caching=False)
    assert "no use for" not in caplog.text
    llm = tiny(
        mtp.folder, speculative_config=MTP, num_gpu_blocks_override=26, max_num_batched_tokens=50
    )
    assert stress(llm, solo, seed=0) > 0
    assert llm._engine.scheduler.preemptions > 0


def test_asking_for_a_layer_that_is_not_there(mtp, tiny_llama):
    with pytest.raises(StartupError, match=r"no MTP layer.*ngram"):
        tiny(tiny_llama, speculative_config=MTP)
    with pytest.raises(StartupError, match=rf"has no {mtp.LAYER}.*ngram"):
        tiny(mtp.plain, speculative_config=MTP, hf_overrides={"num_nextn_predict_layers": 1})
