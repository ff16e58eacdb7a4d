"""Every field of the official clients' types has a verdict, and the server acts on it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Annotated, Literal, Required, get_args, get_origin

import pydantic
import pytest
from anthropic.types import MessageCountTokensParams
from anthropic.types.beta import message_create_params as beta_params
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types import completion_create_params
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from typing_extensions import get_type_hints, is_typeddict

from core_api.protocols.messages_builder import sign
from tests.api import verdicts
from tests.api.verdicts import Fields

# It shows everything that it is given, so a field that reaches it changes the prompt.
TEMPLATE = """{{ tools | tojson }} <tool_call> <think> {{ enable_thinking }}
{% for message in messages %}{{ message | tojson }}{% endfor %}<|assistant|>"""
REPLY = "<think>Hm.</think>So." + '<tool_call>{"name": "a", "arguments": {"input": "x"}}' * 2
ASK = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTIONS = [{"name": name, "parameters": SCHEMA} for name in "ab"]
CHAT_TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", **each} for each in FUNCTIONS]
CLAUDE_TOOLS = [{"name": name, "input_schema": SCHEMA} for name in "ab"]
CLAUDE_REQUEST = {"messages": ASK, "max_tokens": 999, "tools": CLAUDE_TOOLS}
SEARCH = {"type": "tool_search", "execution": "client"}

PROTOCOLS = {
    "chat/completions": (
        CompletionCreateParamsStreaming,
        verdicts.CHAT,
        {"messages": ASK, "tools": CHAT_TOOLS},
    ),
    "completions": (
        completion_create_params.CompletionCreateParamsStreaming,
        verdicts.COMPLETIONS,
        {"prompt": "Hi"},
    ),
    "responses": (
        ResponseCreateParamsStreaming,
        verdicts.RESPONSES,
        {"input": ASK, "tools": RESPONSES_TOOLS},
    ),
    "messages": (MessageCreateParamsStreaming, verdicts.MESSAGES, CLAUDE_REQUEST),
    "messages?beta=true": (
        beta_params.MessageCreateParamsStreaming,
        verdicts.MESSAGES,
        CLAUDE_REQUEST,
    ),
}

# Values that a field's type does not suggest. The first is used if the field is required.
VALUES = {
    "logit_bias": [{"1": 1}],
    "stop_sequences": [["o"]],
    "input_schema": [SCHEMA],
    "properties": [{"day": {}}],
    "signature": ["", sign("Hm.")],
    "allowed_callers": [["code"]],
    "modalities": [["audio"]],
    "include": [["message.output_text.logprobs"]],
    "schema": [{"const": 1}, {"const": 2}],
    "temperature": [0.5],
    "top_p": [0.5],
}
# What an object, or the request, needs beside it to be valid or to show an effect.
BESIDE = {
    "json_schema": {"schema": {}},
    "tools:tool_search": {"execution": "client"},
    "messages:assistant": {"content": "a"},
    "messages:system": {"content": "a"},
    "content:document": {"source": {"type": "text", "data": "a"}},
    "content:thinking": {"thinking": ""},
    "content:input_image": {"image_url": "data:;base64,"},
}
IN_REQUEST = {
    "stream_options": {"stream": True},
    "top_logprobs": {"logprobs": True},
    "functions": {"tools": None},
    "function_call": {"tools": None, "functions": FUNCTIONS},
}
# These name something that must exist, so test_clients.py covers them.
NEED_STATE = {"previous_response_id", "input:item_reference"}


def alternatives(hint):
    """Yield each type that a hint allows, with a function that wraps a value of it as needed."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (None, Literal, dict):
        yield hint, lambda value: value
    elif origin in (list, Iterable, Sequence) or "Sequence" in str(origin):
        for each, wrap in alternatives(arguments[0]):
            yield each, lambda value, wrap=wrap: [wrap(value)]
    else:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from alternatives(argument)


hints = cache(get_type_hints)


def literals(hint):
    return [v for t, _ in alternatives(hint) if get_origin(t) is Literal for v in get_args(t)]


def tag_of(cls):
    tags = [(key, literals(hints(cls).get(key, str))) for key in ("type", "role")]
    return next(({key: values[0]} for key, values in tags if values), {})


def name_of(field, cls):
    return ":".join([field, *(re.sub(r"_\d{8}$", "", tag) for tag in tag_of(cls).values())])


def values_of(field, hint, depth=0):
    if field in VALUES:
        return VALUES[field]
    if field == "tools" and get_origin(next(alternatives(hint))[0]) is dict:  # the allowed ones
        return [[chat | flat] for chat, flat in zip(CHAT_TOOLS, RESPONSES_TOOLS, strict=True)]
    plain = {str: ["a", "b"], int: [2, 3], float: [0.5], bool: [True, False], type(None): []}
    found = []
    for each, wrap in alternatives(hint):
        if is_typeddict(each):
            found += [wrap(least(field, each, depth + 1))] if depth < 5 else []
        else:
            found += map(wrap, literals(each) or plain.get(each, [{"title": "a"}, {"title": "b"}]))
    return found


def least(field, cls, depth=0):
    """The smallest valid object of a class."""
    annotated = hints(cls, include_extras=True).items()
    required = [key for key, hint in annotated if get_origin(hint) is Required]
    values = {key: values_of(key, hints(cls)[key], depth)[:1] for key in required}
    given = {key: each[0] for key, each in values.items() if each}
    return given | tag_of(cls) | BESIDE.get(name_of(field, cls), {})


class Inspector:
    """Walks a request type, and sends a request with each value of each field."""

    def __init__(self, server, route, table):
        self.server, self.route, self.table = server, route, table
        self.seen, self.problems = set(), []

    def observe(self, body):
        reply = self.server.http.post(f"/v1/{self.route}", json=body)
        if reply.status_code != 200:
            return reply.status_code, reply.text
        text, llm = reply.text, self.server.llm
        if self.route == "responses" and not body.get("stream"):  # it repeats much of the request
            text = json.dumps([reply.json()[key] for key in ("output", "metadata", "store")])
        return 200, (re.sub(r"[0-9a-f]{10,}", "", text), llm.prompt, llm.params.model_dump())

    def check(self, where, verdict, name, baseline, bodies):
        before, after = self.observe(baseline), [*map(self.observe, bodies)]
        changes = [each for each in after if each != before]
        holds = {
            "honoured": any(status in (200, 404) for status, _ in changes),
            "noted": any(name in str(seen) and status == 200 for status, seen in changes),
            "seen": any(status == 400 and "takes only text" in text for status, text in changes),
            "ignored": not changes and bodies,
            "refused": any(status == 400 and re.search(name, text) for status, text in changes),
        }
        if before[0] != 200 or not holds[verdict]:
            self.problems.append(f"{where} is not {verdict}: {[before, *changes][-1]!s:.300}")

    def walk(self, name, fields, own, embed):
        listed = self.table[name]._asdict()
        for field, hint in fields.items():
            verdict = next((v for v, names in listed.items() if field in names.split()), None)
            where, context = f"{name}.{field}", {} if name else IN_REQUEST.get(field, {})

            def put(value, field=field, context=context):
                return embed(own | context | {field: value})

            classes = [(each, wrap) for each, wrap in alternatives(hint) if is_typeddict(each)]
            classes.sort(key=lambda pair: tag_of(pair[0]) != {"role": "assistant"})  # it has calls
            if field in NEED_STATE or (not verdict and field in ("type", "role")):
                continue
            if not verdict:
                self.problems.append(f"{where} has no verdict")
            elif verdict == "honoured" and classes:
                for cls, wrap in classes:
                    self.enter(field, cls, lambda value, wrap=wrap, put=put: put(wrap(value)))
            elif (name, field) not in self.seen:
                self.seen.add((name, field))
                values = values_of(field, hint)
                self.check(where, verdict, field, embed(own | context), [*map(put, values)])

    def enter(self, field, cls, put):
        name, own = name_of(field, cls), least(field, cls)
        if (name, cls) in self.seen or name in NEED_STATE:
            return
        self.seen.add((name, cls))
        if field == "input":
            put = self.after_a_question(put)
        if "clear_at" in hints(cls):
            put = self.before_a_question(put)
        if field == "tools":  # other tools stay, one of which can load a deferred one
            others = [CLAUDE_TOOLS[0] | {"name": "c"}] if self.table is verdicts.MESSAGES else []
            others += [SEARCH] * (self.route == "responses" and own["type"] != "tool_search")
            others += [RESPONSES_TOOLS[0] | {"name": "c"}] * (self.route == "responses")
            put = self.beside(put, others)
        if not (verdict := self.table.get(name)) and verdict != Fields():
            self.problems.append(f"{name} has no verdict")
        elif isinstance(verdict, Fields):
            self.walk(name, hints(cls), own, put)
        elif name not in self.seen:
            self.seen.add(name)
            baseline = PROTOCOLS[self.route][2] if verdict != "ignored" else put(None)
            named = f"{name.partition(':')[2]}|tool_choice"
            self.check(
                name,
                verdict,
                named if verdict == "refused" else "cannot read",
                baseline,
                [put(own)],
            )

    @staticmethod
    def after_a_question(put):
        return lambda item: put(item) | {"input": [*ASK, item]}

    @staticmethod
    def before_a_question(put):
        return lambda message: put(message) | {"messages": [message, *ASK]}

    @staticmethod
    def beside(put, others):
        def with_others(tool):
            body = put(tool)
            if body["tools"] == [tool]:
                return body | {"tools": [*filter(None, [tool]), *others]}
            return body

        return with_others


@pytest.mark.parametrize("route", PROTOCOLS)
def test_each_request_field_is_honoured_ignored_or_refused_by_name(mock, route):
    cls, table, base = PROTOCOLS[route]
    server = mock(TEMPLATE, REPLY)
    server.llm.step = 1000
    fields = dict(hints(cls))
    if route == "messages":
        fields = hints(MessageCountTokensParams) | fields
    inspector = Inspector(server, route, table)
    # The request's own tools come first, so that a tool is first met where it has all its effects.
    fields = dict(sorted(fields.items(), key=lambda field: field[0] != "tools"))
    inspector.walk("", fields, base, lambda body: body)
    assert not inspector.problems, "\n".join(inspector.problems)


def test_a_new_field_fails_until_it_has_a_verdict(mock):
    inspector = Inspector(mock(TEMPLATE), "completions", verdicts.COMPLETIONS)
    inspector.walk("", {"novelty": str, "user": str}, {"prompt": "Hi"}, lambda body: body)
    assert inspector.problems == [".novelty has no verdict"]


def test_each_response_field_is_sent_or_known_to_be_left_out(mock):
    """The clients validate strictly, so whatever is sent has the right type."""
    server = mock(TEMPLATE, REPLY)
    gpt, claude, options = server.gpt, server.claude, {"model": "mock"}
    custom = {"type": "custom", "name": "a"}
    grouped = {"type": "namespace", "name": "functions", "description": "", "tools": [custom]}
    calls = [
        (gpt.chat.completions.create, {"messages": ASK, "tools": CHAT_TOOLS}),
        (gpt.chat.completions.create, {"messages": ASK, "functions": FUNCTIONS}),
        (gpt.completions.create, {"prompt": "Hi"}),
        (gpt.responses.create, {"input": ASK, "tools": RESPONSES_TOOLS}),
        (gpt.responses.create, {"input": ASK, "tools": [grouped]}),
        (gpt.responses.create, {"input": ASK, "max_output_tokens": 1}),
        (claude.messages.create, {"messages": ASK, "tools": CLAUDE_TOOLS, "max_tokens": 999}),
    ]
    replies = [gpt.models.list().data, claude.models.list().data]
    for create, body in calls:
        # The package's type for a streamed completion wrongly forbids a finish_reason of null.
        replies += [create(**options, **body)]
        replies += [] if "prompt" in body else [*create(**options, **body, stream=True)]
    sent = defaultdict(set)

    def note(value):
        if isinstance(value, pydantic.BaseModel):
            sent[type(value)] |= value.model_fields_set
            value = [getattr(value, name) for name in value.model_fields_set if name != "tools"]
        for each in value if isinstance(value, list) else ():
            note(each)

    note(replies)
    missing = defaultdict(set)
    for cls, names in sent.items():
        missing[cls.__name__] |= cls.model_fields.keys() - names
    expected = {name: set(fields.split()) for name, fields in verdicts.LEFT_OUT.items()}
    assert {name: fields for name, fields in missing.items() if fields} == expected
