"""Reasoning and tool calls in all three protocols, through the official clients."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.api.actor import FORECAST, KEY, PREFACE, THOUGHT


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


ASK = [{"role": "user", "content": "How is the weather?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
PLACE = Place.model_json_schema() | {"additionalProperties": False}
WEATHER = {"name": "weather", "description": "Looks outside.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": PLACE}}
ACT = {"model": "actor", "temperature": 0}


@pytest.fixture(scope="module")
def claude(actor):
    return anthropic.Anthropic(
        base_url=actor.url, api_key=KEY, max_retries=0, _strict_response_validation=True
    )


def prompt_of(http, **body):
    tokens = http.post("/tokenize", json=body).json()["tokens"]
    return http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_a_round_trip(actor, gpt, http):
    assert "Tool-call parser: hermes" in actor.log.read_text()
    reply = gpt.chat.completions.create(messages=ASK, tools=TOOLS, **ACT)
    (choice,) = reply.choices
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning, choice.message.content) == (THOUGHT, PREFACE)
    assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Paris"}')
    assert choice.finish_reason == "tool_calls"
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4

    result = {"role": "tool", "tool_call_id": call.id, "content": "22 degrees"}
    history = [*ASK, choice.message.model_dump(), result]
    (choice,) = gpt.chat.completions.create(messages=history, tools=TOOLS, **ACT).choices
    assert (choice.message.content, choice.finish_reason) == (FORECAST, "stop")
    prompt = prompt_of(http, messages=history, tools=TOOLS)
    assert "<tool_call>weather Paris</tool_call>" in prompt
    assert all(each in prompt for each in ("Looks outside.", "tool: 22 degrees"))
    assert prompt.count("<|begin|>") == 1
    assert prompt_of(http, prompt="a") == "<|begin|>a"  # so the tokenizer does add one


def test_a_streamed_call_begins_with_its_name(gpt):
    stream = gpt.chat.completions.create(messages=ASK, tools=TOOLS, n=2, stream=True, **ACT)
    chunks = [chunk.choices[0] for chunk in stream]
    ids = set()
    for index in range(2):
        *middle, last = (chunk for chunk in chunks if chunk.index == index)
        deltas = [chunk.delta for chunk in (*middle, last)]
        first, *rest = (call for delta in deltas for call in delta.tool_calls or ())
        assert (first.index, first.type, first.function.name) == (0, "function", "weather")
        assert not any(call.id or call.function.name or call.index for call in rest)
        assert json.loads("".join(call.function.arguments for call in rest)) == {"city": "Paris"}
        assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == THOUGHT
        assert "".join(delta.content or "" for delta in deltas) == PREFACE
        assert (last.finish_reason, any(c.finish_reason for c in middle)) == ("tool_calls", False)
        ids.add(first.id)
    assert len(ids) == 2


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "clock"}}]
)
def test_a_forced_call_follows_the_reasoning(gpt, choice):
    tools = [CLOCK] if choice == "required" else [*TOOLS, CLOCK]
    reply = gpt.chat.completions.create(messages=ASK, tools=tools, tool_choice=choice, **ACT)
    message = reply.choices[0].message
    assert (message.reasoning, message.content) == (THOUGHT, None)
    assert [call.function.name for call in message.tool_calls] == ["clock"]
    Place.model_validate_json(message.tool_calls[0].function.arguments)


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_whole(gpt):
    choice = gpt.chat.completions.create(messages=ASK, tools=TOOLS, stop="city", **ACT).choices[0]
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("stop", 1)


def test_a_strict_tool_is_enforced_even_when_the_model_chooses(gpt):
    tool = openai.pydantic_function_tool(Place, name="weather")
    message = gpt.chat.completions.parse(messages=ASK, tools=[tool], **ACT).choices[0].message
    assert message.content == PREFACE
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Place)  # so not Paris


@pytest.mark.parametrize("tools", [{}, {"tools": TOOLS}])
def test_a_schema_applies_after_the_reasoning(gpt, tools):
    reply = gpt.chat.completions.create(
        messages=ASK,
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": PLACE}},
        logit_bias={str(ord("{") - 33): 10},
        **ACT | tools,
    )
    assert reply.choices[0].message.reasoning == THOUGHT
    Place.model_validate_json(reply.choices[0].message.content)


def test_reasoning_and_tools_can_be_turned_off(gpt):
    options = {"tools": TOOLS, "tool_choice": "none", "reasoning_effort": "none"}
    message = gpt.chat.completions.create(messages=ASK, **options | ACT).choices[0].message
    assert (getattr(message, "reasoning", None), message.tool_calls) == (None, None)
    assert message.content.strip().startswith(PREFACE)


def test_a_model_that_knows_nothing_of_tools_can_be_made_to_call_one(client):
    options = {"model": "smol", "temperature": 0, "tools": [CLOCK], "max_tokens": 40}
    ask = [{"role": "user", "content": "What time is it in Lima?"}]
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    message = client.chat.completions.create(messages=ask, **options | forced).choices[0].message
    (call,) = message.tool_calls
    Place.model_validate_json(call.function.arguments)
    history = [*ask, message, {"role": "tool", "tool_call_id": call.id, "content": "It is 4:17."}]
    reply = client.chat.completions.create(
        messages=history, extra_body={"return_token_ids": True}, **options
    )
    tokens = reply.choices[0].prompt_token_ids
    prompt = client.post(f"{client.base_url}../detokenize", body={"tokens": tokens}, cast_to=object)
    assert all(
        each in prompt["prompt"] for each in ('"Oslo", "Lima"', call.function.arguments, "4:17")
    )


def test_anthropic_round_trip(claude):
    tools = [{"name": "weather", "input_schema": CITY}]
    options = {"model": "actor", "tools": tools, "system": "Be brief and to the point."}
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    whole = claude.messages.create(messages=ASK, max_tokens=9000, **options | thinking)
    with claude.messages.stream(messages=ASK, max_tokens=50, **options) as stream:
        streamed = stream.get_final_message()
    count = claude.messages.count_tokens(messages=ASK, **options).input_tokens
    for message in (whole, streamed):
        thought, text, call = message.content
        assert (thought.thinking, text.text, call.input) == (THOUGHT, PREFACE, {"city": "Paris"})
        assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", 12)
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    assert streamed.usage.cache_read_input_tokens == (count - 1) // 16 * 16

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "22 degrees"}
    history = [*ASK, {"role": "assistant", "content": whole.content}]
    history.append({"role": "user", "content": [result]})
    final = claude.messages.create(messages=history, max_tokens=50, **options)
    assert ([b.text for b in final.content], final.stop_reason) == ([FORECAST], "end_turn")


def test_anthropic_options(claude):
    ask = {"model": "actor", "messages": ASK, "max_tokens": 80}
    stopped = claude.messages.create(stop_sequences=["me ch"], **ask)
    assert (stopped.content[1].text, stopped.stop_reason) == ("Let ", "stop_sequence")
    assert stopped.stop_sequence == "me ch"
    assert claude.messages.create(**ask | {"max_tokens": 2}).stop_reason == "max_tokens"
    tools = [{"name": "clock", "input_schema": PLACE}]
    forced = claude.messages.create(
        tools=tools, tool_choice={"type": "any"}, thinking={"type": "disabled"}, **ask
    )
    assert [Place(**block.input) for block in forced.content]
    assert isinstance(claude.messages.parse(output_format=Place, **ask).parsed_output, Place)


def test_anthropic_errors_have_their_own_shape(claude):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    cases = [
        (claude, {"messages": [{"role": "user", "content": [image]}]}, "invalid_request_error"),
        (claude, {"model": "other"}, "not_found_error"),
        (claude.with_options(api_key="wrong"), {}, "authentication_error"),
    ]
    for caller, change, kind in cases:
        with pytest.raises(anthropic.APIStatusError) as failure:
            caller.messages.create(**{"model": "actor", "messages": ASK, "max_tokens": 5} | change)
        assert (failure.value.body["type"], failure.value.body["error"]["type"]) == ("error", kind)


def test_responses_round_trip(gpt):
    options = ACT | {"tools": [{"type": "function", **WEATHER}], "instructions": "Be brief."}
    whole = gpt.responses.create(input="How is the weather?", **options)
    with gpt.responses.stream(input=ASK, **options) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == PREFACE
    for response in (whole, streamed):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text) == (THOUGHT, PREFACE)
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
        assert (response.status, response.usage.output_tokens) == ("completed", 12)
        assert response.usage.output_tokens_details.reasoning_tokens == 4
    assert streamed.usage.input_tokens_details.cached_tokens > 0

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "22 degrees"}
    final = gpt.responses.create(input=[*ASK, *whole.output, result], **options)
    assert final.output_text == FORECAST


def test_responses_options(gpt):
    assert isinstance(gpt.responses.parse(input=ASK, text_format=Place, **ACT).output_parsed, Place)
    cut = gpt.responses.create(input=ASK, max_output_tokens=2, **ACT)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    asked = gpt.responses.create(input=ASK, tools=[{"type": "function", **WEATHER}], **ACT)
    result = {"type": "function_call_output", "call_id": asked.output[-1].call_id, "output": "22"}
    final = gpt.responses.create(input=[result], previous_response_id=asked.id, **ACT)
    whole = gpt.responses.input_tokens.count(input=[*ASK, *asked.output, result])
    assert (final.output_text, final.usage.input_tokens) == (FORECAST, whole.input_tokens)


@pytest.mark.parametrize(
    ("route", "change", "message"),
    [
        ("chat/completions", {"tool_choice": "required"}, "tools is empty"),
        ("chat/completions", {"tools": TOOLS, "tool_choice": CLOCK}, "not among the tools"),
        ("chat/completions", {"tools": TOOLS * 2}, "same name"),
        ("chat/completions", {"tools": [{"type": "custom"}]}, "tools.0.custom is required"),
        ("chat/completions", {"tools": TOOLS, "guided_regex": "a"}, "only be held to JSON"),
        ("chat/completions", {"typical_p": 0.5}, "typical_p is not supported"),
        ("chat/completions", {"messages": [{"role": "assistant", "tool_calls": [1]}]}, "function"),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools.0"),
        ("responses", {"background": True}, "background is not supported"),
        ("responses", {"stop": "a"}, "stop is not supported"),
        ("messages", {"structured_outputs": {"regex": "a"}}, "structured_outputs is not supp"),
        ("chat/completions", {"guided_grammar": "root ::= root"}, "cannot be enforced"),
        ("responses", {"temperature": -1}, "temperature"),
        ("messages", {"tool_choice": {"type": "tool", "name": "a"}}, "not among the tools"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "type bash_2025"),
        ("chat/completions", {"echo": True}, "echo is not supported"),
    ],
)
def test_what_cannot_be_done_is_refused(http, route, change, message):
    body = {"messages": ASK, "max_tokens": 5} if route != "responses" else {"input": ASK}
    body |= change
    reply = http.post(f"/v1/{route}", json=body)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


@pytest.mark.parametrize(("path", "status"), [("/chat/completions", 404), ("/v1/models", 405)])
def test_a_route_that_does_not_exist_is_named(http, path, status):
    reply = http.post(path, json={})
    assert (reply.status_code, "allow" in reply.headers) == (status, status == 405)
    assert f"no route POST {path}. /openapi.json" in reply.json()["error"]["message"]


@pytest.mark.parametrize("usage", [{}, {"include_usage": True, "continuous_usage_stats": True}])
def test_a_chats_prompt_is_at_the_top_level_as_in_vllm(gpt, http, usage):
    tokens = http.post("/tokenize", json={"messages": ASK}).json()["tokens"]
    options = {"messages": ASK, "max_tokens": 2, "n": 2} | ACT
    options["extra_body"] = {"return_token_ids": True, "prompt_logprobs": 0}
    whole = gpt.chat.completions.create(**options)
    assert whole.prompt_token_ids == tokens
    assert [int(*position) for position in whole.prompt_logprobs[1:]] == tokens[1:]

    first, *others = gpt.chat.completions.create(**options, stream=True, stream_options=usage)
    assert first.prompt_token_ids == tokens
    assert not any(hasattr(chunk, "prompt_token_ids") for chunk in others)


def test_vllms_fields_reach_the_engine(gpt, http):
    def answer(**extra):
        options = {"max_tokens": 8, "logprobs": True, "extra_body": extra}
        return gpt.chat.completions.create(messages=ASK, **options | ACT).choices[0]

    assert answer(thinking_token_budget=1).message.reasoning == "I should"
    assert "should" not in str(answer(bad_words=["<think>"]).message)
    only = ord("a") - 33
    choice = answer(allowed_token_ids=[only], return_tokens_as_token_ids=True)
    assert choice.message.content == "a" * 8
    assert {each.token for each in choice.logprobs.content} == {f"token_id:{only}"}
    body = {"prompt": "a", "logprobs": 0, "max_tokens": 1, "return_tokens_as_token_ids": True}
    reply = http.post("/v1/completions", json=body | {"allowed_token_ids": [only]}).json()
    assert reply["choices"][0]["logprobs"]["tokens"] == [f"token_id:{only}"]
