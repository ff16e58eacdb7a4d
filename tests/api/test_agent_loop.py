"""A real model calls a tool and answers from its result, in each protocol, with no parser flags."""

import json

import anthropic
import openai
import pytest

from tests.api.histories import SCHEMA
from tests.support.processes import serve

MODEL = "ibm-granite/granite-3.3-2b-instruct"
TOOL = {"name": "get_weather", "description": "Gives the current weather in a city."}
RESULT = "17 degrees"


def chat_loop(gpt, _, question):
    messages = [{"role": "user", "content": question}]
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]

    def turn():
        options = {"tools": tools, "max_tokens": 60, "stream_options": {"include_usage": True}}
        with gpt.chat.completions.stream(
            model="m", messages=messages, temperature=0, **options
        ) as s:
            return s.get_final_completion()

    (choice,) = turn().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    final = turn()
    assert final.choices[0].finish_reason == "stop"
    cached = final.usage.prompt_tokens_details.cached_tokens / final.usage.prompt_tokens
    return json.loads(call.function.arguments), final.choices[0].message.content, cached


def responses_loop(gpt, _, question):
    tools = [{"type": "function", "parameters": SCHEMA, **TOOL}]

    def turn(**options):
        options |= {"tools": tools, "max_output_tokens": 60, "temperature": 0}
        with gpt.responses.stream(model="m", **options) as stream:
            return stream.get_final_response()

    first = turn(input=question)
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    final = turn(input=[result], previous_response_id=first.id)
    cached = final.usage.input_tokens_details.cached_tokens / final.usage.input_tokens
    return json.loads(call.arguments), final.output_text, cached


def messages_loop(_, claude, question):
    messages = [{"role": "user", "content": question}]
    options = {"tools": [TOOL | {"input_schema": SCHEMA}], "extra_body": {"temperature": 0}}

    def turn():
        with claude.messages.stream(
            model="m", messages=messages, max_tokens=60, **options
        ) as stream:
            return stream.get_final_message()

    first = turn()
    call = first.content[-1]
    assert first.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    final = turn()
    assert final.stop_reason == "end_turn"
    hit, missed = final.usage.cache_read_input_tokens, final.usage.input_tokens
    return call.input, final.content[0].text, hit / (hit + missed)


LOOPS = {"Paris": chat_loop, "Oslo": responses_loop, "Lima": messages_loop}


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    flags = ["--served-model-name", "m", "--max-model-len", "1024", "--max-num-seqs", "2"]
    flags += ["--kv-cache-memory-bytes", "256M", "--max-num-batched-tokens", "64"]
    with serve(tmp_path_factory.mktemp("granite"), MODEL, *flags) as server:
        options = {"api_key": "unused", "max_retries": 0}
        yield (
            openai.OpenAI(base_url=f"{server.url}/v1", **options),
            anthropic.Anthropic(base_url=server.url, **options),
        )


@pytest.mark.full
@pytest.mark.parametrize("city", LOOPS, ids=["chat", "responses", "messages"])
def test_a_streamed_tool_loop_finishes_and_its_second_turn_is_cached(clients, city):
    arguments, answer, cached = LOOPS[city](*clients, f"What is the weather in {city}?")
    print(f"{arguments} {answer!r} {cached:.0%} cached")
    assert (arguments, "17" in answer) == ({"city": city}, True)
    assert cached >= 0.8
