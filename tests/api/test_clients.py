"""What Claude Code, Codex and vLLM's clients send, through the official packages."""

import json
import random
from pathlib import Path
from typing import Annotated, Literal

import anthropic
import llguidance
import openai
import pydantic
import pytest

from core_api.custom_input import CustomInput
from tests.api.histories import SCHEMA, Chat

ASK = [{"role": "user", "content": "Weather?"}]
MOCK = {"model": "mock"}
PATCH = '*** Begin Patch\n+say "é😀" \\n\n*** End Patch'


def calling(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def answered(*content):
    call = {"type": "tool_use", "id": "toolu_1", "name": "search", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": list(content)}
    return [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def test_claude_codes_request_gives_the_same_prompt_whatever_its_billing_header(mock):
    server, prompts = mock("qwen3.5", "Hm.</think>Sun."), set()
    cached = {"cache_control": {"type": "ephemeral"}}
    for nonce in ("1a2b3", "4c5d6"):
        header = f"x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch={nonce};"
        with server.claude.beta.messages.stream(
            **MOCK,
            max_tokens=32000,
            system=[{"type": "text", "text": t, **cached} for t in (header, "Be brief.")],
            messages=[*ASK, {"role": "system", "content": "A reminder."}],
            tools=[
                {"name": "weather", "input_schema": SCHEMA},
                {"type": "web_search_20250305", "name": "web_search"},
            ],
            thinking={"type": "adaptive"},
            output_config={"effort": "xhigh"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": "a"},
            betas=["interleaved-thinking-2025-05-14"],
        ) as stream:
            assert stream.get_final_text() == "Sun."
        prompts.add(server.llm.prompt)
    (prompt,) = prompts
    assert ["billing" in prompt, "web_search" in prompt, "system\nBe brief." in prompt] == [0, 0, 1]


def test_a_deferred_tool_is_defined_where_a_result_refers_to_it(mock):
    server = mock("qwen3", calling("weather", city="Bern"))
    weather = {"name": "weather", "description": "Looks outside.", "defer_loading": True}
    tools = [each | {"input_schema": SCHEMA} for each in ({"name": "search"}, weather)]
    options = MOCK | {"max_tokens": 99, "tools": tools}
    server.claude.messages.create(messages=ASK, **options)
    before = server.llm.prompt
    reference = {"type": "tool_reference", "tool_name": "weather"}
    (call,) = server.claude.messages.create(messages=answered(reference), **options).content
    assert (call.name, call.input) == ("weather", {"city": "Bern"})
    assert "Looks outside." not in before
    assert "Looks outside." in server.llm.prompt.removeprefix(before)[-300:]
    assert server.llm.prompt.startswith(before)
    server.claude.messages.create(messages=answered(*[reference] * 3), **options)
    assert server.llm.prompt.count("Looks outside.") == 1
    with pytest.raises(anthropic.BadRequestError, match="'other', which is not among"):
        server.claude.messages.create(
            messages=answered(reference | {"tool_name": "other"}), **options
        )


def test_documents_and_search_results_are_text_and_a_tools_image_is_noted(mock):
    text = {"type": "text", "media_type": "text/plain", "data": "Rain is wet."}
    found = {"source": "a.txt", "title": "Sun", "content": [{"type": "text", "text": "It is hot."}]}
    blocks = [
        {"type": "document", "source": text, "title": "Rain"},
        {"type": "search_result", **found},
    ]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    messages = [
        {"role": "user", "content": blocks},
        *answered(*blocks, image, image | {"type": "document"}),
    ]
    (server := mock()).claude.messages.create(**MOCK, max_tokens=9, messages=messages)
    shown = "Document: Rain\nRain is wet.\nSearch result: Sun\nSource: a.txt\nIt is hot."
    assert (server.llm.prompt.count(shown), server.llm.prompt.count("cannot read")) == (2, 2)


def test_a_system_message_may_be_for_one_turn_only(mock):
    server, options = mock("gpt-oss"), MOCK | {"max_tokens": 9}
    reminder = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    messages = [*ASK, reminder, {"role": "system", "output_config": {"effort": "low"}}]
    server.claude.beta.messages.create(messages=messages, **options)
    assert "Effort: low" in server.llm.prompt
    assert "Hurry." in server.llm.prompt
    messages += [{"role": "assistant", "content": "Sun."}, *ASK]
    server.claude.beta.messages.create(messages=messages, **options)
    assert "Effort: medium" in server.llm.prompt
    assert "Hurry." not in server.llm.prompt


def test_thinking_that_is_not_displayed_still_comes_back(mock):
    server = mock(
        "{% for m in messages %}{{ m.content }}{{ m.reasoning }}{% endfor %}<think>",
        "Hé.</think>Sun.",
    )
    options = MOCK | {"max_tokens": 99, "thinking": {"type": "adaptive", "display": "omitted"}}
    with server.claude.messages.stream(messages=ASK, **options) as stream:
        message = stream.get_final_message()
    assert (message.content[0].thinking, message.content[1].text) == ("", "Sun.")
    history = [*ASK, {"role": "assistant", "content": message.content}, *ASK]
    server.claude.messages.create(messages=history, **options)
    assert "Sun.Hé." in server.llm.prompt


GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /.*/'}
FUNCTION = {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}
CODEX = MOCK | {
    "instructions": "You are a coding agent.",
    "tools": [
        FUNCTION,
        {"type": "web_search", "external_web_access": False},
        {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR},
        {"type": "namespace", "name": "mcp__wiki__", "description": "Wiki.", "tools": [FUNCTION]},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "high", "summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    "text": {"verbosity": "low"},
    "prompt_cache_key": "a",
    "store": False,
    "extra_body": {"client_metadata": {"a": "b"}},
}


def test_codexs_tools_their_calls_and_their_outputs(mock, caplog, monkeypatch):
    monkeypatch.setattr("core_api.tools._reported_types", set())
    calls = calling("apply_patch", input=PATCH) + calling("mcp__wiki__read", city="Bern")
    server = mock("qwen3", f"<think>Hm.</think>{calls}")
    events = list(server.gpt.responses.create(input=ASK, stream=True, **CODEX))
    items = [event.item for event in events if event.type == "response.output_item.done"]
    _, patch, read = items
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert (patch.type, patch.input, "".join(deltas)) == ("custom_tool_call", PATCH, PATCH)
    assert len(deltas) > 1
    assert (read.namespace, read.name, read.arguments) == (
        "mcp__wiki__",
        "read",
        '{"city": "Bern"}',
    )
    assert "Begin Patch" in server.llm.prompt
    assert "web_search" not in server.llm.prompt

    outputs = [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Patched."},
        {"type": "function_call_output", "call_id": read.call_id, "output": "A page."},
    ]
    server.gpt.responses.create(input=[*ASK, *items, *outputs], **CODEX)
    expected = [
        json.dumps({"input": PATCH}, ensure_ascii=False),
        'read", "arguments',
        "Patched.",
        "A page.",
    ]
    assert all(each in server.llm.prompt for each in expected)
    assert caplog.text.count("type web_search are not supported") == 1


def test_codex_searches_for_a_deferred_tool_and_then_calls_it(mock):
    server = mock("qwen3", calling("tool_search", query="wiki"))
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    asked = server.gpt.responses.create(input=ASK, tools=[search], **MOCK)
    (call,) = asked.output
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "wiki"})
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": CODEX["tools"][-1:]}
    server.llm.reply = calling("mcp__wiki__read")
    options = MOCK | {"tools": [search], "previous_response_id": asked.id}
    (call,) = server.gpt.responses.create(input=[found], **options).output
    assert (call.namespace, call.name) == ("mcp__wiki__", "read")
    assert 'tool\nYou can now call this tool: {"name": "mcp__wiki__read"' in server.llm.prompt


def test_a_custom_tool_in_chat(mock):
    server = mock("qwen3", calling("apply_patch", input=PATCH))
    options = MOCK | {"tools": [{"type": "custom", "custom": {"name": "apply_patch"}}]}
    message = server.gpt.chat.completions.create(messages=ASK, **options).choices[0].message
    assert message.tool_calls[0].custom.input == PATCH
    server.gpt.chat.completions.create(messages=[*ASK, message], **options)
    assert json.dumps({"input": PATCH}, ensure_ascii=False) in server.llm.prompt


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"patch": PATCH}), PATCH),
        ('{"input": "a\\ud83d!"}', "a?!"),
        ('{"a": 1}', '{"a": 1}'),
    ],
)
def test_a_custom_tools_input_is_the_same_in_any_chunks(arguments, text):
    for chunks in ([arguments], arguments):
        reader = CustomInput()
        assert "".join(map(reader.push, chunks)) + reader.finish() == text


def test_a_stored_response_is_continued_without_its_instructions(mock):
    responses = (server := mock("qwen3", "Sun.")).gpt.responses
    first = responses.create(input="One?", instructions="Be brief.", **MOCK)
    with responses.stream(input="Two?", previous_response_id=first.id, **MOCK) as stream:
        second = stream.get_final_response()
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    third = responses.create(input="Three?", previous_response_id=second.id, store=False, **MOCK)
    continued = server.llm.prompt
    counted = responses.input_tokens.count(input="Three?", previous_response_id=second.id)
    assert counted.input_tokens == third.usage.input_tokens

    answer = {"type": "item_reference", "id": second.output[0].id}
    one, two, three = ({"role": "user", "content": text} for text in ("One?", "Two?", "Three?"))
    responses.create(input=[one, *first.output, two, answer, three], **MOCK)
    assert server.llm.prompt == continued
    for gone in (first, third):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="is not stored") as failure:
            responses.create(input="More?", previous_response_id=gone.id, **MOCK)
        assert failure.value.code == "previous_response_not_found"


def test_references_cannot_multiply_a_stored_item(mock):
    gpt = mock().gpt
    reference = {"id": gpt.responses.create(input=ASK, **MOCK).output[0].id}
    with pytest.raises(openai.BadRequestError, match="referred to 2 times"):
        gpt.responses.create(input=[*ASK, reference, *ASK, reference], **MOCK)


def test_the_store_forgets_what_was_used_longest_ago(mock):
    responses = mock(max_stored_response_bytes=25_000).gpt.responses
    first, second = (responses.create(input="a" * 9000, **MOCK) for _ in range(2))
    responses.retrieve(first.id)
    huge, third = (responses.create(input="a" * size, **MOCK) for size in (30_000, 9000))
    assert (huge.store, third.store) == (False, True)
    assert [responses.retrieve(each.id).id for each in (first, third)] == [first.id, third.id]
    with pytest.raises(openai.NotFoundError, match="--max-stored-response-bytes"):
        responses.retrieve(second.id)


@pytest.mark.parametrize(("size", "most"), [(300, 9), (100, 150), (90_000, 9)])
def test_a_long_prompt_is_refused_in_the_words_that_make_clients_compact(mock, size, most):
    server, long = mock(max_model_len=200), [{"role": "user", "content": "a" * size}]
    for create in (
        lambda: server.gpt.chat.completions.create(messages=long, max_tokens=most, **MOCK),
        lambda: server.gpt.responses.create(input=long, max_output_tokens=most, **MOCK),
    ):
        with pytest.raises(openai.BadRequestError) as failure:
            create()
        assert failure.value.code == "context_length_exceeded"
        assert failure.value.body["message"].startswith(
            "This model's maximum context length is 200"
        )
    if size > 200:
        with pytest.raises(
            anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 200"
        ):
            server.claude.messages.create(messages=long, max_tokens=most, **MOCK)


def test_a_response_has_the_clients_request_id_under_both_names(mock):
    headers = mock().http.get("/v1/models", headers={"x-request-id": "mine-1"}).headers
    assert (headers["x-request-id"], headers["request-id"]) == ("mine-1", "mine-1")


def test_models_have_each_clients_own_shape(mock):
    server = mock(max_model_len=200)
    (model,) = server.claude.models.list()
    assert (model.type, model.id, model.max_input_tokens) == ("model", "mock", 200)
    assert server.claude.models.retrieve("mock") == model
    assert server.gpt.models.retrieve("mock").object == "model"


def post(server, route="chat/completions", **body):
    reply = server.http.post(f"/v1/{route}", json={"messages": ASK} | body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def grammar_of(server):
    """Return a new matcher for the latest request's grammar."""
    request, end = server.llm.request, server.llm.tokenizer.pretrained.eos_token_id
    lexer = llguidance.LLTokenizer(request.vocabulary.tokenizer, eos_token=end)
    return llguidance.LLMatcher(lexer, request.grammar, log_level=0)


def allows(server, text):
    matcher, tokens = grammar_of(server), server.llm.tokenizer.encode(text, False)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Record(pydantic.BaseModel):
    path: Path
    data: bytes
    key: pydantic.UUID4
    secret: pydantic.SecretStr
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    format: Literal["path"]


def test_pydantics_formats_and_tagged_unions_are_enforced_as_far_as_they_constrain(mock):
    server, schema, rng = mock("gemma"), Record.model_json_schema(), random.Random(0)
    tokenizer, tool = server.llm.tokenizer, {"function": {"name": "a", "parameters": schema}}
    post(server, tools=[tool], tool_choice="required")
    post(server, structured_outputs={"json": schema, "disable_any_whitespace": True})
    closers = tokenizer.encode('"}', False)
    for _ in range(5):
        matcher, tokens = grammar_of(server), []
        while not matcher.is_accepting():
            allowed = [token for token, on in enumerate(matcher.compute_logit_bias()) if on]
            tokens.append(rng.choice([t for t in closers if t in allowed] or allowed))
            assert matcher.consume_token(tokens[-1])
        Record.model_validate_json(tokenizer.decode(tokens))


def tag(begin, content, end="</f>"):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


NUMBER = {"type": "json_schema", "json_schema": {"type": "integer"}}
TRIGGERED = {"type": "triggered_tags", "triggers": ["<f="], "tags": [tag("<f=a>", NUMBER)]}
OLD_FORM = {"structures": [{"begin": "<f=a>", "schema": {"type": "integer"}, "end": "</f>"}]}
WORDS = {
    "type": "or",
    "elements": [{"type": "regex", "pattern": "b+"}, {"type": "const_string", "value": "c"}],
}


@pytest.mark.parametrize(
    ("format_", "valid", "invalid"),
    [
        (
            OLD_FORM | {"triggers": ["<f="]},
            ["", "So <f=a>1</f>, <f=a>2</f>."],
            ["<f=a>x</f>", "<f=b"],
        ),
        (
            {"format": TRIGGERED | {"at_least_one": True, "stop_after_first": True}},
            ["<f=a>1</f>"],
            ["", "<f=a>1</f>."],
        ),
        (
            {
                "format": TRIGGERED
                | {"triggers": ["<start_of_turn>"], "tags": [tag("<start_of_turn>a", NUMBER)]}
            },
            ["So <start_of_turn>a1</f>."],
            ["So <start_of_turn>b"],
        ),
        (
            {"format": {"type": "sequence", "elements": [tag("<f>", {"type": "any_text"}), WORDS]}},
            ["<f>a < b</f>bb", "<f></f>c"],
            ["<f>a</f>d</f>c"],
        ),
        (
            {"format": TRIGGERED | {"type": "tags_with_separator", "separator": ","}},
            ["", "<f=a>1</f>,<f=a>2</f>"],
            ["So"],
        ),
    ],
)
def test_a_structural_tag_constrains_only_its_parts(mock, format_, valid, invalid):
    server, whole = mock("gemma"), {"type": "structural_tag", **format_}
    for body in (
        {"response_format": whole},
        {"structured_outputs": {"structural_tag": json.dumps(whole)}},
    ):
        post(server, **body)
        assert [text for text in valid + invalid if allows(server, text)] == valid


def test_only_the_allowed_tools_can_be_called_but_all_are_shown(mock):
    server, other = mock(), {"type": "function", "function": {"name": "clock"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [other]}}
    post(server, tools=[Chat.tool, other], tool_choice=choice)
    call = '<tool_call>\n{"name": "%s", "arguments": {}}\n</tool_call>'
    assert [allows(server, text) for text in ("Hi", call % "clock", call % "weather")] == [1, 1, 0]
    assert "Looks outside." in server.llm.prompt


@pytest.mark.parametrize(
    ("template", "before", "call"),
    [
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
            '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "a"}',
        ),
        (
            "granite",
            "<think>Hm.</think>",
            '<|tool_call|>[{"name": "weather", "arguments": {"city": "a"}}]',
        ),
        (
            "qwen3.5",
            "Hm.</think>\n\n",
            "<tool_call>\n<function=weather>\n<parameter=city>\na\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_a_call_is_forced_after_the_reasoning(mock, template, before, call):
    server = mock(template, before + call)
    message = post(server, tools=[Chat.tool], tool_choice="required")["choices"][0]["message"]
    assert (message["reasoning"], message["tool_calls"][0]["function"]["arguments"]) == (
        "Hm.",
        '{"city": "a"}',
    )
    assert (allows(server, before + call), allows(server, before + "No.")) == (True, False)
    strict = {"function": Chat.tool["function"] | {"strict": True}}
    post(server, tools=[strict])
    header = "<|channel|>final<|message|>" * (template == "gpt-oss")
    assert (allows(server, before + call), allows(server, f"{before}{header}No.")) == (True, True)
    assert not allows(server, before + call.replace("city", "town"))


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", {"thinking_token_budget": 7}),
        ("chat/completions", {"reasoning": {"max_tokens": 7}}),
        ("chat/completions", {"thinking": {"type": "enabled", "budget_tokens": 7}}),
        ("responses", {"input": ASK, "thinking_token_budget": 7}),
        ("messages", {"max_tokens": 99, "thinking": {"type": "enabled", "budget_tokens": 7}}),
    ],
)
def test_a_thinking_budget_applies_if_the_model_reasons(mock, route, body):
    for template, budget in ("qwen3", 7), ("gemma", None):
        post(server := mock(template), route, **body)
        assert server.llm.params.thinking_token_budget == budget


def test_reasoning_can_be_turned_off_in_each_dialect_and_on_any_model(mock):
    for off in ({"reasoning": {"enabled": False}}, {"thinking": {"type": "disabled"}}):
        post(mock("gemma"), **off)
        post(server := mock("qwen3.5"), **off)
        assert server.llm.prompt.endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        ("granite", "document<|end_of_role|>title: Rain\nIt is wet."),
        ("qwen3", '"title": "Rain", "text": "It is wet."'),
    ],
)
def test_documents_are_in_the_prompt(mock, template, shown):
    post(server := mock(template), documents=[{"title": "Rain", "text": "It is wet."}])
    assert shown in server.llm.prompt


def test_a_prompt_is_truncated_on_request(mock):
    server, prompt = mock(max_model_len=200), "a" + "b" * 90_000 + "cd"
    cases = [({}, "bcd"), ({"truncation_side": "right"}, "abb")]
    cases += [({"truncate_prompt_tokens": -1, "max_tokens": 198}, "cd")]
    for options, kept in cases:
        body = {"prompt": prompt, "echo": True, "truncate_prompt_tokens": 3} | options
        assert post(server, "completions", **body)["choices"][0]["text"] == f"{kept}Fine."
    post(server, truncate_prompt_tokens=4)
    assert server.llm.prompt == "ant\n"


def test_the_samplers_take_their_names_and_defaults_over_http(mock):
    post(server := mock(), dry_multiplier=1, dry_penalty_last_n=9, xtc_probability=0.5)
    params = server.llm.params
    assert (params.dry_range, params.dry_sequence_breakers) == (9, ["\n", ":", '"', "*"])


def test_choices_may_not_repeat_a_prompt_without_limit(mock):
    server = mock(max_repeated_tokens=100)
    post(server, "completions", prompt="a" * 50, echo=True, n=3)
    post(server, "completions", prompt="a" * 50, n=4)
    reply = server.http.post("/v1/completions", json={"prompt": "a" * 50, "echo": True, "n": 4})
    assert (reply.status_code, "--max-repeated-tokens is 100" in reply.text) == (400, True)
