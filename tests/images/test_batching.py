"""Images under chunked prefill, prefix caching, preemption and speculation."""

import shutil

import pytest
import torch

from core import LLM, SamplingParams
from core.layers.vision import find_tower
from tests.core import test_batching as property_test
from tests.images.checkpoints import checkpoint
from tests.images.pictures import noise, said
from tests.support import quantized
from tests.support.mtp import MTP
from tests.support.oracle import scored, scoring

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)
PICTURES = [noise(90, 40), noise(90, 40, seed=1), noise(25, 60, seed=2)]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
FULL = pytest.mark.full
PAGE = 16


def random_requests(model):
    """A `random_request` whose prompts share their starts, and often differ only in an image."""
    random_params = property_test.random_request

    def request(rng):
        pictures = [rng.choice(PICTURES) for _ in range(rng.choice([0, 1, 1, 2, 3]))]
        text = "Look at this." * rng.choice([0, 3]) + f"{model.family.written}, " * len(pictures)
        prompt = {"prompt": f"{text}What is it?{'!' * rng.randrange(9)}"}
        return prompt | {"multi_modal_data": {"image": pictures}}, random_params(rng)[1]

    return request


@pytest.mark.parametrize(
    ("name", "budget", "pages", "drafts"),
    [
        ("qwen3.5", 23, 16, NGRAM),
        ("gemma3", 21, 14, None),
        pytest.param("gemma4-moe", 75, 24, NGRAM, marks=FULL),
        pytest.param("gemma4-e2b", 40, 24, None, marks=FULL),
        pytest.param("idefics3", 9, 14, None, marks=FULL),
    ],
)
def test_the_same_bits_whatever_else_runs(monkeypatch, always_draft, name, budget, pages, drafts):
    model = checkpoint(name)
    monkeypatch.setattr(property_test, "random_request", random_requests(model))
    length = {"max_model_len": pages * PAGE}
    solo = model.llm(
        enable_prefix_caching=False, enforce_eager=True, async_scheduling=False, **length
    )
    llm = model.llm(
        num_gpu_blocks_override=pages + 1,
        max_num_batched_tokens=budget,
        speculative_config=drafts,
        **length,
    )
    assert property_test.stress(llm, solo, seed=0) > 0
    assert llm._engine.scheduler.preemptions > 0


@pytest.mark.parametrize("name", ["idefics3", "qwen3.5", "gemma3"])
def test_requests_that_differ_only_in_an_image_share_no_page_past_its_start(name):
    model, changed = checkpoint(name), PICTURES[0].copy()
    changed.paste((0, 0, 0), (84, 34, 90, 40))  # only a corner, which is in its last tokens
    llm, fresh = model.llm(), model.llm(enable_prefix_caching=False)
    chats = [[said("a" * 70, picture, "b" * 100)] for picture in (PICTURES[0], changed)]
    first, other, again = (llm.chat(chats[index], GREEDY)[0] for index in (0, 1, 0))
    assert first.prompt_token_ids == other.prompt_token_ids
    start = first.prompt_token_ids.index(model.image_token)
    assert other.num_cached_tokens <= start < len(first.prompt_token_ids) - 100
    assert again.num_cached_tokens > len(first.prompt_token_ids) - 100
    if name == "idefics3":  # the others resume only where they took a checkpoint
        assert other.num_cached_tokens == start // PAGE * PAGE
    assert again.outputs == first.outputs != other.outputs
    assert other.outputs == fresh.chat(chats[1], GREEDY)[0].outputs

    # Nor do they when they run together, where one may wait for the other's pages.
    llm.reset_prefix_cache()
    assert [each.outputs for each in llm.chat(chats, GREEDY)] == [first.outputs, other.outputs]


def count_encodings(llm, monkeypatch):
    tower, calls = find_tower(llm._engine.model_runner.graph_runner.model), []
    encode = tower.encode
    monkeypatch.setattr(tower, "encode", lambda *given: calls.append(1) or encode(*given))
    return tower, calls


def test_each_distinct_image_is_encoded_once(monkeypatch):
    llm = checkpoint("qwen3.5").llm(max_num_batched_tokens=16, enable_prefix_caching=False)
    _, calls = count_encodings(llm, monkeypatch)
    as_object = {"type": "image_pil", "image_pil": PICTURES[0]}
    chats = [[said(PICTURES[0], PICTURES[1], PICTURES[0])], [said("Another.", as_object)]]
    for _ in range(2):
        llm.chat(chats, SamplingParams(n=3, max_tokens=2))
    assert len(calls) == 2


def test_the_cache_of_embeddings_is_bounded_and_a_prefix_hit_needs_none(monkeypatch):
    llm = checkpoint("idefics3").llm()
    tower, calls = count_encodings(llm, monkeypatch)
    tower.max_cached_tokens = 12  # the three tiles of one picture
    chats = [[said(picture, "a" * 40)] for picture in PICTURES]
    first = [llm.chat(chat, GREEDY)[0].outputs for chat in chats]
    assert (len(calls), len(tower.cache)) == (9, 3)
    assert (llm.chat(chats[0], GREEDY)[0].outputs, len(calls)) == (first[0], 9)
    llm.reset_prefix_cache()
    assert (llm.chat(chats[0], GREEDY)[0].outputs, len(calls)) == (first[0], 12)


def test_mtp_drafts_change_no_answer(tmp_path, always_draft):
    model, seeded = checkpoint("qwen3.5"), torch.Generator().manual_seed(0)
    tensors, block = model.model.state_dict(), "model.language_model.layers.1."
    layer = {k.replace(block, "layers.0."): v for k, v in tensors.items() if k.startswith(block)}
    layer["fc.weight"] = torch.randn(128, 256, generator=seeded) / 16
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        layer[f"{name}.weight"] = torch.zeros(128)
    tensors |= {f"mtp.{name}": each.clone() for name, each in layer.items()}
    folder = shutil.copytree(model.folder, tmp_path / "mtp")
    quantized.rewrite(folder, folder, tensors)
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 24}
    llm = LLM(folder, dtype="float32", speculative_config=MTP, **limits)
    chats = [[said("a" * 11 * n, *PICTURES[n:], "b")] for n in range(3)]
    for ours, plain in zip(*(e.chat(chats, scoring(12)) for e in (llm, model.llm())), strict=True):
        assert ours.num_drafted_tokens
        assert scored(ours).equal(scored(plain))
