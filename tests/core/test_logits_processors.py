"""The logits processors in a real engine, against definitions that share no code with them."""

import math
import re
import sys
from collections import Counter

import pytest
import torch
from pydantic import ValidationError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    NoBadWordsLogitsProcessor,
    PreTrainedTokenizerFast,
    TemperatureLogitsWarper,
    TopPLogitsWarper,
)

from core import LLM, SamplingParams, StructuredOutputsParams
from core.errors import InvalidRequestError
from tests.support import checkpoints
from tests.support.oracle import all_logprobs, assert_no_leak, reference_model, tiny

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
PROMPT = checkpoints.random_tokens(12)
MERGES = ["< /", "t h", "i n", "th in", "thin k", "> a", ". </", "a b", "Ġ ab", "Ġ c"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer spells </think> in three tokens, the outer ones of which can merge further."""
    path = checkpoints.write(tmp_path_factory.mktemp("spelled"), "llama")
    merges = [tuple(each.split()) for each in MERGES]
    words = ["<unk>", "<s>", "<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += map("".join, merges)
    backend = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def model(folder):
    return reference_model(folder)


@pytest.fixture(scope="module")
def llm(folder):
    options = {"dtype": "float32", "max_num_seqs": 128, "reasoning_parser": "deepseek_r1"}
    with LLM(folder, **options) as started:
        yield started


@pytest.fixture(scope="module")
def ids(folder):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return lambda text: tokenizer.encode(text, add_special_tokens=False)


def greedy(llm, prompt=PROMPT, **params):
    params = {"temperature": 0, "max_tokens": 40, "ignore_eos": True} | params
    return llm.generate(prompt, SamplingParams(**params))[0].outputs[0]


def expected(model, change, count=40):
    """Greedy decoding in transformers, with `change(tokens, logits)` before each choice."""
    tokens = list(PROMPT)
    for _ in range(count):
        change(tokens, logits := all_logprobs(model, tokens)[-1].clone())
        tokens.append(int(logits.argmax()))
    return tokens[len(PROMPT) :]


def only(allowed, logits):
    logits[[n for n in range(len(logits)) if n not in allowed]] = -torch.inf


def test_bad_words_and_allowed_tokens_are_as_in_transformers(llm, model, ids):
    allowed, words = ids("xyzc") + ids(" c"), ["c", "xy", "zzx"]
    banned = [ids(gap + word) for word in words for gap in ("", " ")]

    def change(tokens, logits):
        only(allowed, logits)
        output = torch.tensor([[0, *tokens[len(PROMPT) :]]])
        logits.copy_(NoBadWordsLogitsProcessor(banned)(output, logits[None])[0])

    free, got = (greedy(llm, allowed_token_ids=allowed, bad_words=each) for each in ([], words))
    assert got.token_ids == expected(model, change)
    assert not any(word in got.text for word in words)
    assert sum(word in free.text for word in words) >= 2


def test_a_bad_word_that_begins_in_the_prompt_is_let_through(llm, ids):
    got = greedy(llm, "x", bad_words=["xy"], logit_bias={ids("y")[0]: 100}, max_tokens=1)
    assert got.text == "y"


def dry_penalties(tokens, dry_range=0, dry_max_ngram=12, breakers=(), allowed=2, occurrences=8):
    """Aphrodite's rule, with its default of stopping at a repeat of 8 tokens."""
    text, found = tokens[-dry_range:], {}
    reach = min(len(text) - 1, dry_max_ngram)
    reach = min([reach, *(back for back in range(reach + 1) if text[-1 - back] in breakers)])
    ends = [end for end in range(len(text) - 1) if text[end] == text[-1]][-occurrences:]
    for end in reversed(ends) if reach > allowed else ():
        sizes = range(2, min(end, reach) + 2)
        equal = [n for n in sizes if text[end + 1 - n : end + 1] == text[-n:]]
        if size := max((n for n in equal if set(breakers).isdisjoint(text[-n:])), default=0):
            found[text[end + 1]] = max(size, found.get(text[end + 1], 0))
            if size >= 8:
                break
    return {token: 0.3 * 1.75 ** (size - allowed) for token, size in found.items()}


@pytest.mark.parametrize(
    ("params", "rule"),
    [
        ({}, {}),
        ({"dry_range": 9, "dry_max_ngram": 3}, {"dry_range": 9, "dry_max_ngram": 3}),
        ({"dry_allowed_length": 1, "dry_max_occurrences": 2}, {"allowed": 1, "occurrences": 2}),
        ({"dry_sequence_breakers": ["z"]}, {"breakers": "z"}),
    ],
)
def test_dry_follows_aphrodites_rule(llm, model, ids, params, rule):
    allowed, rule = ids("xyz"), rule | {"breakers": ids(rule.get("breakers", ""))}

    def change(tokens, logits):
        only(allowed, logits)
        for token, penalty in dry_penalties(tokens, **rule).items():
            logits[token] -= penalty

    got = greedy(llm, allowed_token_ids=allowed, dry_multiplier=0.3, **params).token_ids
    assert got == expected(model, change) != greedy(llm, allowed_token_ids=allowed).token_ids


def test_xtc_excludes_the_top_choices_that_the_filters_leave(llm, model):
    scores = all_logprobs(model, PROMPT[:2])[-1:]
    kept = TopPLogitsWarper(0.8)(None, TemperatureLogitsWarper(0.7)(None, scores)).softmax(-1)[0]
    top = kept.topk(4)
    threshold, rest = top.values[2:].mean().item(), kept.index_fill(0, top.indices[:2], 0)
    assert rest.count_nonzero() > 2
    params = {"temperature": 0.7, "top_p": 0.8, "xtc_threshold": threshold, "xtc_probability": 0.6}
    (output,) = llm.generate(PROMPT[:2], SamplingParams(n=1000, max_tokens=1, seed=0, **params))
    counts = Counter(each.token_ids[0] for each in output.outputs)
    for token, p in enumerate((0.4 * kept + 0.6 * rest / rest.sum()).tolist()):
        slack = 4 * math.sqrt(1000 * p * (1 - p)) + 2 if p else 0
        assert abs(counts[token] - 1000 * p) <= slack, token


def test_greedy_xtc_takes_the_least_of_the_likely_tokens(llm, model):
    top = all_logprobs(model, PROMPT)[-1].exp().topk(4)
    got = greedy(llm, max_tokens=1, xtc_probability=1, xtc_threshold=top.values[2:].mean().item())
    assert got.token_ids == [top.indices[2]]


def following(text):
    """Parameters under which the model writes only this, as far as it is let."""
    return {"ignore_eos": False, "structured_outputs": StructuredOutputsParams(regex=text)}


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_the_thinking_budget_forces_the_end_marker_once(llm, ids, budget):
    x = {"logit_bias": {ids("x")[0]: 100}, "thinking_token_budget": budget}
    assert re.fullmatch(f"x{{{budget}}}</think>x+", greedy(llm, "q<think>", **x).text)
    assert set(greedy(llm, "q<think></think>", **x).text) == {"x"}
    assert set(greedy(llm, "q", **x).text) == {"x"}  # it never began to think


def test_a_grammar_takes_over_when_the_budget_ends_the_reasoning(llm, ids):
    options = {"logit_bias": {ids("x")[0]: 100}, "thinking_token_budget": 5} | following("[0-9]{3}")
    got = greedy(llm, "q<think>", **options)
    assert re.fullmatch(r"x{5}</think>\s*[0-9]{3}", got.text)
    assert got.finish_reason == "stop"


SCRIPT = """
from core.plugins import LogitsProcessorEntry, hookimpl

CORE_API = 2

@hookimpl
def core_logits_processors():
    yield LogitsProcessorEntry("script", "script_op:follow", arguments="script:arguments")

def arguments(request):
    text = (request.params.extra_args or {}).get("script")
    return text and [50.0, *request.encode(text, "script")]
"""
SCRIPT_OP = """
from core.ops import logits_processor

@logits_processor(lambda vocabulary: [[1.0, 3, 4]])
def follow(logits, batch):
    for row in batch.each(logits):
        for token in row.ints[1 + len(row.tokens) - row.prompt_len :][:1]:
            row.logits[token] += row.floats[0]
"""


@pytest.fixture
def scripted(folder, install_plugin, always_draft):
    """An engine that drafts, with a plugin's processor that makes the model write a given text."""
    install_plugin("script", SCRIPT, script_op=SCRIPT_OP)
    options = {
        "reasoning_parser": "deepseek_r1",
        "num_gpu_blocks_override": 12,
        "max_model_len": 90,
    }
    with LLM(folder, speculative_config=NGRAM, **options) as started:
        yield started
    for module in ("script", "script_op"):
        sys.modules.pop(module, None)


def test_a_plugins_processor_and_the_budget_hold_through_drafts_and_preemption(scripted, ids):
    assert len(ids(".</think>a")) == 3
    long, short = "<think>" + "xy" * 20, "<think>xy.</think>a" + "xy" * 20
    cut = "<think>" + "xy" * 6 + "</think>" + "yx" * 9
    scripts = [(long, 12, cut), (short, 12, short), (long, None, long)] * 2
    params = [
        SamplingParams(
            max_tokens=len(ids(wanted)), thinking_token_budget=budget, extra_args={"script": script}
        )
        for script, budget, wanted in scripts
    ]
    outputs = scripted.generate([PROMPT * 2] * len(params), params)
    assert [output.outputs[0].text for output in outputs] == [each[2] for each in scripts]
    assert all(output.num_accepted_tokens for output in outputs)
    assert scripted._engine.scheduler.preemptions > 0


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"allowed_token_ids": [301]}, "allowed_token_ids has the token id 301"),
        ({"allowed_token_ids": [2], "min_tokens": 1}, "ban every one of allowed_token_ids"),
        ({"bad_words": ["x"]}, "bad_words needs a tokenizer"),
        ({"dry_multiplier": 1, "dry_base": 1}, "dry_base should be above 1"),
        ({"dry_multiplier": 1, "dry_sequence_breaker_ids": [-1]}, "breaker_ids has the token id"),
        ({"thinking_token_budget": 5}, "--reasoning-parser"),
    ],
)
def test_what_cannot_be_honoured_is_refused(plain, params, message):
    with pytest.raises(InvalidRequestError, match=message):
        plain.generate(PROMPT, SamplingParams(**params))
    assert_no_leak(plain)


@pytest.fixture(scope="module")
def plain(tiny_llama):
    return tiny(tiny_llama)


def test_the_largest_arguments_are_served(llm):
    params = {"dry_multiplier": 1e6, "dry_base": 1e6, "dry_max_ngram": 256, "dry_range": 1 << 70}
    params |= {"dry_max_occurrences": 256, "thinking_token_budget": 1 << 70, "xtc_threshold": 0}
    assert greedy(llm, allowed_token_ids=[9], xtc_probability=1, **params).token_ids == [9] * 40


@pytest.mark.parametrize(
    "params", [{"bad_words": [""]}, {"bad_words": ["x"] * 4097}, {"allowed_token_ids": []}]
)
def test_bad_parameters_are_named(params):
    with pytest.raises(ValidationError, match=next(iter(params))):
        SamplingParams(**params)
