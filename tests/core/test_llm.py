"""The Python interface, in process and in a child."""

import asyncio
import os
import signal

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from core import LLM, AsyncLLM, SamplingParams
from core.errors import EngineDeadError, InvalidRequestError, StartupError
from tests.core.test_detokenizer import write_sentencepiece_style
from tests.support import checkpoints
from tests.support.oracle import assert_no_leak, reference_model, tiny
from tests.support.processes import children, is_gone

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def smol():
    with LLM(checkpoints.SMOL) as llm:
        yield llm


def test_chat_equals_greedy_transformers(smol):
    tokenizer = AutoTokenizer.from_pretrained(checkpoints.SMOL)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    model = reference_model(checkpoints.SMOL)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=20)[0, len(prompt) :]

    (output,) = smol.chat(QUESTION, SamplingParams(temperature=0, max_tokens=20))
    assert output.prompt_token_ids == prompt
    assert output.outputs[0].token_ids == expected.tolist()
    assert output.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)


def test_stop_strings(smol):
    def ending(**params):
        (output,) = smol.generate("1, 2, 3, 4,", SamplingParams(temperature=0, **params))
        return output.outputs[0].text, output.outputs[0].stop_reason

    assert ending(stop=["6, 7", "9"]) == (" 5, ", "6, 7")
    assert ending(stop="6, 7", include_stop_str_in_output=True) == (" 5, 6, 7", "6, 7")
    assert ending(stop=",", min_tokens=4) == (" 5, 6", ",")
    assert ending(stop="6, 8", max_tokens=6) == (" 5, 6,", None)
    assert_no_leak(smol)


def test_a_template_that_writes_bos_gets_only_one(tmp_path):
    folder = write_sentencepiece_style(checkpoints.write(tmp_path, "llama"))
    template = "{{ bos_token }}{{ messages[0].content }}{{ tail }}"
    llm = tiny(folder, skip_tokenizer_init=False, chat_template=template)
    (output,) = llm.chat([{"role": "user", "content": "a"}], chat_template_kwargs={"tail": "b"})
    assert output.prompt == "<s>ab"
    assert output.prompt_token_ids.count(0) == 1
    assert llm.generate("a")[0].prompt_token_ids.count(0) == 1


def test_ctrl_c_at_any_moment_leaves_the_engine_usable(tiny_llama):
    llm, params = tiny(tiny_llama), SamplingParams(seed=0, ignore_eos=True)
    expected = llm.generate([5, 6], params)[0].outputs
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    interrupted = 0
    try:
        for attempt in range(1, 40):
            try:
                signal.setitimer(signal.ITIMER_REAL, attempt / 5000)
                llm.generate([[7]] * 20, SamplingParams(max_tokens=None, ignore_eos=True))
            except KeyboardInterrupt:
                interrupted += 1
            assert llm.generate([5, 6], params)[0].outputs == expected
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert interrupted > 30  # Python drops one that lands in the collector's callbacks
    assert_no_leak(llm)


def test_a_misspelt_keyword_is_named():
    with pytest.raises(StartupError, match="Did you mean max_model_len"):
        LLM(max_model_length=5)


async def test_the_async_twin(tiny_llama):
    prompts, params = [[5, 6], [7]], SamplingParams(n=2, seed=0, max_tokens=30, ignore_eos=True)
    expected = {
        (output.prompt_index, choice.index): choice.token_ids
        for output in tiny(tiny_llama).generate(prompts, params)
        for choice in output.outputs
    }
    endless = SamplingParams(max_tokens=None, ignore_eos=True, n=64)
    async with AsyncLLM(
        tiny_llama, max_restarts=0, skip_tokenizer_init=True, max_num_seqs=4
    ) as llm:
        with pytest.raises(InvalidRequestError):
            llm.generate([999])

        abandoned = llm.generate(np.array([[9]]), endless, priority=True)
        await anext(abandoned)
        await abandoned.aclose()

        streamed = {}
        async for output in llm.generate(prompts, params):
            await asyncio.sleep(0.01)  # a slow reader gets fewer, larger pieces
            for piece in output.outputs:
                streamed.setdefault((output.prompt_index, piece.index), []).extend(piece.token_ids)
        assert streamed == expected

        doomed, engine = llm.generate([9], endless), children(os.getpid())[-1]
        await anext(doomed)
        os.kill(engine, signal.SIGKILL)
        with pytest.raises(EngineDeadError, match="killed by SIGKILL"):
            [_ async for _ in doomed]
        assert is_gone(engine)
