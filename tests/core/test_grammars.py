"""Grammars in the engine, on a model with random weights, which would never follow one itself."""

import json
import os
import re
import signal
from pathlib import Path

import jsonschema
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from core import LLM, AsyncLLM, SamplingParams, StructuredOutputsParams
from core.messages import GrammarVocabulary
from core.platforms.thread_stream import ThreadStream
from core.scheduler.grammar import GrammarCompiler, GrammarMatcher
from core.scheduler.scheduler import Scheduler
from tests.support import checkpoints
from tests.support.oracle import assert_no_leak
from tests.support.processes import children

SCHEMA = {
    "type": "array",
    "items": {"enum": ["one two", "é", 1234]},
    "minItems": 8,
    "maxItems": 9,
}
PATTERN = r"(ab ){20}[0-9]{20}"
DEMANDS = [StructuredOutputsParams(json=SCHEMA), StructuredOutputsParams(regex=PATTERN), None]
PARAMS = [
    SamplingParams(
        structured_outputs=demand,
        seed=seed,
        temperature=seed,
        max_tokens=250 if demand else 60,
        logit_bias=None if demand else {7: 30},
    )
    for seed in range(2)
    for demand in DEMANDS
]
PROMPTS = [[5 + i] * 20 for i in range(len(PARAMS))]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
SMALL = {"tokenizer": checkpoints.SMOL, "max_model_len": 300}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With fewer tokens than its tokenizer, and not a multiple of eight."""
    return checkpoints.write(tmp_path_factory.mktemp("wide"), "llama", vocab_size=1003)


@pytest.fixture(scope="module")
def expected(model):
    with LLM(model, async_scheduling=False, **SMALL) as llm:
        pairs = zip(PROMPTS, PARAMS, strict=True)
        return [llm.generate(prompt, params)[0].outputs[0] for prompt, params in pairs]


def test_outputs_follow_their_grammars(expected):
    for listed, patterned in (expected[:2], expected[3:5]):
        jsonschema.validate(json.loads(listed.text), SCHEMA)
        assert re.fullmatch(PATTERN, patterned.text)
        assert listed.finish_reason == patterned.finish_reason == "stop"


@pytest.mark.usefixtures("always_draft")
def test_batching_preemption_and_speculation_change_nothing(model, expected):
    with LLM(model, speculative_config=NGRAM, num_gpu_blocks_override=20, **SMALL) as llm:
        outputs = llm.generate(PROMPTS, PARAMS)
        assert [output.outputs[0] for output in outputs] == expected
        assert llm._engine.scheduler.preemptions > 0
        assert all(output.num_accepted_tokens > 0 for output in outputs[:3])
        assert_no_leak(llm)


def test_masks_are_computed_while_the_forward_pass_is_queued(model, monkeypatch):
    """And each forward pass is queued before the step before it is waited for."""
    events = []

    def note(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (events.append(name), function(*args))[1])

    with LLM(model, **SMALL) as llm:
        for owner, name in (
            (ThreadStream, "submit"),
            (Scheduler, "commit"),
            (GrammarMatcher, "masks"),
        ):
            note(owner, name)
        (output,) = llm.generate(PROMPTS[1], PARAMS[1].model_copy(update={"max_tokens": 9}))
    assert len(output.outputs[0].token_ids) == 9
    assert events == [
        "submit",
        "masks",
        "submit",
        *["submit", "commit", "masks", "submit"] * 8,
        "commit",
    ]


def test_only_an_accepted_draft_can_lead_a_grammar_into_a_dead_end():
    text = Path(hf_hub_download(checkpoints.SMOL, "tokenizer.json")).read_text()
    compiler = GrammarCompiler(GrammarVocabulary(text, 49152, 49152, [2]))
    a, b, x = (Tokenizer.from_str(text).token_to_id(letter) for letter in "abx")

    def after(sampled, drafts):
        matcher = compiler.matcher('start: "a" endless | "b"\nendless: endless "x"', [])
        matcher.drafts = drafts
        count = len(matcher.masks(3))
        matcher.advance([sampled])
        return count, matcher.error

    assert after(b, [x, a]) == (1, None)  # a draft that is not allowed ends the masks
    assert after(b, [a, x]) == (2, None)
    assert after(a, [a, x]) == (2, "no text can satisfy it")


@pytest.mark.full
@pytest.mark.parametrize(
    "layout",
    [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}, {"data_parallel_size": 2}],
)
def test_several_ranks_change_nothing(model, expected, layout):
    with LLM(model, speculative_config=NGRAM, **SMALL | layout) as llm:
        assert [output.outputs[0] for output in llm.generate(PROMPTS, PARAMS)] == expected


@pytest.mark.full
async def test_a_grammar_resumes_after_a_crash(model, expected):
    before = set(children(os.getpid()))
    async with AsyncLLM(model, max_num_seqs=2, **SMALL) as llm:
        (engine,) = set(children(os.getpid())) - before
        texts = [""] * len(PROMPTS)
        async for output in llm.generate(PROMPTS, PARAMS):
            texts[output.prompt_index] += output.outputs[0].text
            if engine and output.prompt_index == 1 and texts[1]:
                engine = os.kill(engine, signal.SIGKILL)
        assert (texts, llm.stats.restarts) == ([each.text for each in expected], 1)
