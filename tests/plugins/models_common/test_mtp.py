"""Qwen's MTP drafts against an implementation made of transformers' own layers."""

import pytest

from core import SamplingParams
from core.errors import StartupError
from tests.support import hub
from tests.support.checkpoints import random_tokens
from tests.support.mtp import MTP, QwenMTP, watching_drafts
from tests.support.oracle import assert_no_leak, tiny

pytestmark = pytest.mark.usefixtures("always_draft")

PROMPTS = [random_tokens(40), random_tokens(5, seed=1)]
GREEDY = SamplingParams(
    max_tokens=30, temperature=0, frequency_penalty=1, ignore_eos=True, logprobs=1
)
LIMIT = 5e-5


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    return QwenMTP(tmp_path_factory.mktemp("mtp"))


def drafting(folder, **settings):
    """The outputs for `PROMPTS`, and the drafts that were made for them."""
    llm = tiny(folder, speculative_config=MTP, max_num_batched_tokens=24, **settings)
    with watching_drafts() as drafts:
        outputs = llm.generate(PROMPTS, GREEDY)
    assert_no_leak(llm)
    return outputs, drafts


def check_drafts(mtp, every, **settings):
    settings |= {"dtype": "float32"}
    outputs, drafts = drafting(mtp.folder, **settings)
    rate = sum(o.num_accepted_tokens for o in outputs) / sum(o.num_drafted_tokens for o in outputs)
    errors = mtp.draft_errors(drafts, outputs, every)
    print(f"accepted {rate:.0%}, largest error {max(map(max, errors.values())):.1e}")
    assert 0.2 < rate < 0.95  # so some states had to be taken back, and some were kept
    assert errors.keys() == {0, 1, 2}
    assert max(map(max, errors.values())) < LIMIT
    return outputs, tiny(mtp.folder, **settings).generate(PROMPTS, GREEDY)


def test_drafts_match_and_leave_the_logprobs_unchanged(mtp, caplog):
    outputs, undrafted = check_drafts(mtp, every=7)
    assert [o.outputs for o in outputs] == [o.outputs for o in undrafted]
    # Not even of the MTP layer's tensors, when they go unread.
    assert not [each for each in caplog.records if each.name.startswith("core")]


@pytest.mark.full
@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "qwen3-next"])
def test_the_drafts_of_each_family(tmp_path, family, platform):
    outputs, undrafted = check_drafts(QwenMTP(tmp_path, family), every=1, platform=platform)
    for output, expected in zip(outputs, undrafted, strict=True):
        assert output.outputs[0].token_ids == expected.outputs[0].token_ids


@pytest.mark.full
def test_the_comparison_catches_the_hidden_state_before_the_embedding(mtp, tmp_path):
    swapped = mtp.projection.roll(len(mtp.projection), dims=1)
    hub.write_as_on_the_hub(tmp_path, "qwen3.5-moe", mtp.tensors | {"mtp.fc.weight": swapped})
    outputs, drafts = drafting(tmp_path, dtype="float32")
    error = min(map(min, mtp.draft_errors(drafts, outputs, every=20).values()))
    print(f"{error:.2f}")
    assert error > 0.2


def test_asking_for_a_layer_that_is_not_there(mtp):
    with pytest.raises(StartupError, match=r"no mtp\.\* tensors.*ngram"):
        tiny(mtp.plain, speculative_config=MTP)
    with pytest.raises(StartupError, match=r"no MTP layer to draft with.*ngram"):
        tiny(mtp.folder, speculative_config=MTP, hf_overrides={"mtp_num_hidden_layers": 0})
