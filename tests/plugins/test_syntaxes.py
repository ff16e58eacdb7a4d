"""Every tool syntax, against outputs in the form that the models' chat templates give."""
# ruff: noqa: RUF001

import json
import random
import re
from itertools import pairwise

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.parsers import (
    JSON_CALLS,
    CallArguments,
    CallStart,
    Content,
    OutputParser,
    choose_syntaxes,
    tool_grammar,
)
from core.plugins import Registry
from core_models_common.parsers import hermes, llama, mistral
from core_models_deepseek.parsers import dsml, v3
from tests.support.parsing import Message, Vocabulary, events_of, merged, parse


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def write_hermes(calls):
    return "\n".join(
        f"<tool_call>\n{dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls
    )


def write_llama(calls):
    return "; ".join(dumps({"name": n, "parameters": a}) for n, a in calls)


def write_array(calls):
    return dumps([{"name": n, "arguments": a} for n, a in calls])


def write_mistral(calls):
    return "".join(f"[TOOL_CALLS]{n}[ARGS]{dumps(a)}" for n, a in calls)


def write_v3(calls):
    bodies = [f"function<｜tool▁sep｜>{n}\n```json\n{dumps(a)}\n```" for n, a in calls]
    return marked("\n", bodies)


def write_v31(calls):
    return marked("", [f"{n}<｜tool▁sep｜>{dumps(a)}" for n, a in calls])


def marked(between, bodies):
    calls = between.join(f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>" for body in bodies)
    return f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"


def parameter(key, form, text):
    return f'<｜DSML｜parameter name="{key}"{form}>{text}</｜DSML｜parameter>\n'


def invoke(name, body):
    return f'<｜DSML｜invoke name="{name}">\n{body}</｜DSML｜invoke>\n'


def write_dsml(calls):
    def one(key, value):
        if isinstance(value, str):
            return parameter(key, ' string="true"', value)
        return parameter(key, ' string="false"', dumps(value))

    body = "".join(invoke(n, "".join(one(*item) for item in a.items())) for n, a in calls)
    return f"<｜DSML｜function_calls>\n{body}</｜DSML｜function_calls>"


# The syntax, how its models write, and their tokenizer's special tokens.
FORMS = {
    "json": (JSON_CALLS, write_array, ()),
    "hermes": (hermes.CALLS, write_hermes, hermes.CALLS.markers),
    "llama3_json": (llama.CALLS, write_llama, llama.CALLS.markers),
    "mistral-array": (mistral.CALLS, lambda c: "[TOOL_CALLS]" + write_array(c), ["[TOOL_CALLS]"]),
    "mistral-args": (mistral.CALLS, write_mistral, mistral.CALLS.markers),
    "deepseek_v3": (v3.V3_CALLS, write_v3, v3.V3_CALLS.markers),
    "deepseek_v31": (v3.V31_CALLS, write_v31, v3.V31_CALLS.markers),
    "deepseek_v32": (dsml.CALLS, write_dsml, dsml.CALLS.markers),
}
every_form = pytest.mark.parametrize("form", FORMS)

SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "unit": {"type": "string", "enum": ["c", "celsius", "°F"]},
        },
        "required": ["city"],
        "additionalProperties": False,
    },
    "now": {"type": "object", "properties": {}, "additionalProperties": False},
}
CALLS = [("weather", {"city": 'Zürich "HB"\n', "days": 3}), ("now", {})]


def decoded(message):
    return [(name, json.loads(arguments)) for name, arguments in message.calls]


@every_form
def test_calls_are_read_and_the_text_around_them_is_kept(form):
    syntax, write, _ = FORMS[form]
    before = "" if syntax.leading_openers else "Let me look.\n\n"
    text = f"<think>\nHm.\n</think>\n\n{before}{write(CALLS)}\n"
    message = parse(text, syntax, SCHEMAS, hermes.THINK)
    assert (message.reasoning, message.content) == ("Hm.", before.strip())
    assert decoded(message) == CALLS
    assert parse(f"{write(CALLS)}\nDone.", syntax, SCHEMAS).content == "Done."


@every_form
def test_markers_inside_a_string_end_nothing(form):
    syntax, write, _ = FORMS[form]
    text = f"{write(CALLS)}</think>```}}]".replace("</｜DSML｜parameter>", "")
    message = parse(write([("weather", {"city": text})]), syntax, SCHEMAS, hermes.THINK)
    assert (message.content, decoded(message)) == ("", [("weather", {"city": text})])


@every_form
def test_the_name_and_the_arguments_stream_before_the_call_ends(form):
    syntax, write, _ = FORMS[form]
    parser = OutputParser(None, syntax, "", SCHEMAS)
    text = write(CALLS)
    events = merged(e for char in text[: text.index("rich")] for e in parser.push(char))
    assert events == [CallStart("weather"), CallArguments('{"city": "Zü')]


@every_form
def test_a_truncated_output_gives_the_start_of_its_calls_or_its_text(form):
    syntax, write, _ = FORMS[form]
    text = write([("weather", {"city": "Bern", "days": 3}), ("now", {})])
    whole = parse(text, syntax, SCHEMAS).calls
    for end in range(len(text)):
        message = parse(text[:end], syntax, SCHEMAS)
        assert message.calls or message.content == text[:end]
        for (name, arguments), (full_name, full) in zip(message.calls, whole, strict=False):
            assert name == full_name
            assert full.startswith(arguments.partition("<")[0])  # half a DSML tag is just text


JUNK = ['"', "\\", "{", "}", "[", "]", ",", ":", ";", " ", "\n", "<", "</think>", "<think>", "§"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


@every_form
@pytest.mark.parametrize("examples", [30, pytest.param(500, marks=pytest.mark.full)])
def test_damaged_output_parses_alike_in_any_chunks_and_loses_nothing(form, examples):
    syntax, write, _ = FORMS[form]
    sample = write([("weather", {"city": "§ \\", "days": [1.5, {"§": None}]}), ("now", {})])
    insertions = st.sampled_from([*JUNK, *syntax.markers, *syntax.openers, sample, ""])
    places = st.integers(0, len(sample))

    @settings(max_examples=examples)
    @given(
        st.lists(st.tuples(places, st.sampled_from([0, 0, 1, 5, 999]), insertions), max_size=4),
        st.lists(places, max_size=12),
        st.sampled_from(["", "<think>§</think> "]),
    )
    def check(edits, cuts, thought):
        text = sample
        for at, removed, inserted in edits:
            text = text[:at] + inserted + text[at + removed :]
        text = thought + text
        bounds = [0, *sorted(cuts), None]
        chunks = [text[start:end] for start, end in pairwise(bounds)]
        args = syntax, SCHEMAS, hermes.THINK
        assert events_of(chunks, *args) == events_of([text], *args)
        message = parse(text, *args)
        assert repr(message).count("§") == text.count("§")
        if not message.calls and "<think>" not in text:
            assert message.content == text

    check()


@every_form
@settings(max_examples=15)
@given(arguments=st.dictionaries(st.text("abc_é", max_size=3), VALUES, max_size=3))
def test_any_arguments_come_back_equal(form, arguments):
    syntax, write, _ = FORMS[form]
    message = parse(write([("f", arguments)]), syntax, {"f": {}})
    assert (message.content, decoded(message)) == ("", [("f", arguments)])


POINT = {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}
AWKWARD = {
    **SCHEMAS,
    'say "hi"\\\n😀\x7f': {},
    "now <eos>": {"properties": {'a"b': {"type": "boolean"}}, "required": ['a"b']},
    " [x": {"anyOf": [POINT, {"required": ["y"]}]},
    "draw": {
        "$defs": {"Point": POINT},
        "properties": {
            "path": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "maxItems": 2},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "note": {"type": ["string", "null"]},
        },
        "required": ["code"],
    },
    "tree": {"properties": {"child": {"$ref": "#"}}, "additionalProperties": False},
}


@every_form
@pytest.mark.parametrize(
    ("special", "walks"),
    [(True, 3), *(pytest.param(special, 40, marks=pytest.mark.full) for special in (True, False))],
)
def test_whatever_the_grammar_allows_parses_to_valid_calls(form, special, walks):
    syntax, _, tokens = FORMS[form]
    vocabulary, rng = Vocabulary(tokens if special else ()), random.Random(0)
    for parallel in (False, True):
        grammar = tool_grammar(syntax, AWKWARD, parallel, vocabulary.added)
        for _ in range(walks):
            text = vocabulary.walk(grammar, rng)
            message = parse(text, syntax, AWKWARD)
            assert message.content == "", text
            assert len(message.calls) >= 1 if parallel else len(message.calls) == 1
            for name, arguments in decoded(message):
                assert isinstance(arguments, dict)
                jsonschema.Draft202012Validator(AWKWARD[name]).validate(arguments)


@every_form
def test_the_grammar_allows_what_the_model_would_write_and_no_more(form):
    syntax, write, tokens = FORMS[form]
    vocabulary = Vocabulary(tokens)
    one, many = (tool_grammar(syntax, SCHEMAS, p, vocabulary.added) for p in (False, True))
    assert vocabulary.accepts(many, write(CALLS))
    assert vocabulary.accepts(one, write([("weather", {"city": "a</b>｜/", "unit": "celsius"})]))
    for calls in (CALLS, [("other", {})], [("weather", {})], [("weather", {"city": 1})]):
        assert not vocabulary.accepts(one, write(calls))
    assert not vocabulary.accepts(many, "")
    assert not vocabulary.accepts(many, write(CALLS).replace("3", "  3"))


def call(name="now", arguments="{}", content=""):
    return Message(content, [(name, arguments)])


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        ("hermes", '<tool_call>{"name": "now", "arguments": {}}', call()),
        ("hermes", '<tool_call>{"name": "now", "arguments": {}\n</tool_call>', call()),
        ("hermes", '<tool_call>{"name": "made_up"}</tool_call>', call("made_up")),
        ("hermes", 'A\n<tool_call>{"name": "now"}</tool_call>\nB', call(content="A\nB")),
        ("hermes", 'A<tool_call>{"name": "now"}</tool_call> B', call(content="A B")),
        ("hermes", '<tool_call><tool_call>{"name": "now"}', call(content="<tool_call>")),
        ("hermes", "Write <tool_call> and </tool_call>. ", None),
        ("hermes", '<tool_call>{"name": "\\ud800"}</tool_call>', None),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "now"}', call()),
        ("llama3_json", 'So: <|python_tag|>{"name": "x"};', call("x", content="So:")),
        ("llama3_json", '{"name": "Ada", "parameters": {}}', None),
        ("llama3_json", '{"name": "now", "description": "The time."}', None),
        ("llama3_json", 'You could send {"name": "now", "parameters": {}}', None),
        ("llama3_json", '<|python_tag|>brave_search.call(query="x")', None),
        ("mistral-array", '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "a1"}]', call()),
        ("mistral-args", "[TOOL_CALLS]now[CALL_ID]abcDEF123[ARGS]{}", call()),
        ("mistral-args", "[TOOL_CALLS]now{}", call()),
        ("mistral-args", "[TOOL_CALLS]I cannot [do] that.", None),
        ("deepseek_v3", marked("", ["function<｜tool▁sep｜>now\n{}"]), call()),
        ("deepseek_v3", marked("", ["function<｜tool▁sep｜>now\n```json\n\n```"]), call()),
        ("deepseek_v31", marked("", ["now<｜tool▁sep｜>"]), call()),
        ("deepseek_v31", marked("", ["now<｜tool▁sep｜>[1]"]), None),
        ("deepseek_v32", invoke("now", '{"a": 1}\n'), call(arguments='{"a": 1}')),
        ("deepseek_v32", invoke("now", "nonsense"), None),
    ],
)
def test_variants_that_models_write(form, text, expected):
    assert parse(text, FORMS[form][0], SCHEMAS) == (expected or Message(text))


def test_an_answer_in_json_is_not_held_back_from_a_llama():
    parser = OutputParser(None, llama.CALLS, "", SCHEMAS)
    assert parser.push('{"age": 3') == [Content('{"age": 3')]


@pytest.mark.parametrize(
    ("key", "form", "text", "value"),
    [
        ("days", ' string="true"', "3", 3),
        ("city", ' string="false"', "1010", "1010"),
        ("city", ' string="false"', '"Bern"', "Bern"),
        ("other", ' string="false"', '["</｜DSML｜parameter>"]', ["</｜DSML｜parameter>"]),
        ("city", "", " null\n", " null\n"),
        ("days", "", "3", 3),
        ("days", ' string="false"', "three", "three"),
        ("other", ' string="false"', "NaN", "NaN"),
        ("other", ' string="true"', "3", "3"),
    ],
)
def test_dsml_values_take_the_type_that_the_schema_gives(key, form, text, value):
    message = parse(invoke("weather", parameter(key, form, text)), dsml.CALLS, SCHEMAS)
    assert decoded(message) == [("weather", {key: value})]


@pytest.mark.parametrize("properties", [None, [], {"a": True}, {"a": {"type": {}}}])
def test_dsml_survives_a_malformed_schema(properties):
    schemas = {"f": {"properties": properties, "required": 1}}
    assert decoded(parse(write_dsml([("f", {"a": 1})]), dsml.CALLS, schemas)) == [("f", {"a": 1})]
    assert "%json" in tool_grammar(dsml.CALLS, schemas, False, {})


def test_call_ids_are_fresh_and_suit_the_template():
    assert re.fullmatch("[a-zA-Z0-9]{9}", mistral.CALLS.call_id())
    assert re.fullmatch("call_[0-9a-f]+", hermes.CALLS.call_id())
    assert mistral.CALLS.call_id() != mistral.CALLS.call_id()


R1 = "<｜Assistant｜> </think> <｜tool▁sep｜> ```json"
LLAMA = '<|start_header_id|> "parameters": '


@pytest.mark.parametrize(
    ("template", "reasoning", "tools"),
    [
        ("", "none", "none"),
        ("<|im_start|>", "none", "none"),
        ("<tool_call>", "none", "hermes"),
        ("<tool_call> <think>", "qwen3", "hermes"),
        ("<tool_call> <function=", "none", "none"),
        ("<|start_header_id|>", "none", "none"),
        (LLAMA, "none", "llama3_json"),
        (f"{LLAMA} <tool_call>", "none", "hermes"),
        ("[TOOL_CALLS] [THINK]", "mistral", "mistral"),
        ("<｜Assistant｜> <｜tool▁sep｜> ```json", "none", "deepseek_v3"),
        (R1, "deepseek_r1", "deepseek_v3"),
        ("<｜Assistant｜> thinking <think> <｜tool▁sep｜>", "deepseek_v3", "deepseek_v31"),
        ("<｜Assistant｜> thinking <think> ｜DSML｜ function_calls", "deepseek_v3", "deepseek_v32"),
    ],
)
def test_the_template_picks_the_syntaxes(template, reasoning, tools, caplog):
    with caplog.at_level("INFO", "core"):
        chosen = choose_syntaxes(Registry.discover(), "auto", "auto", template, {})
    assert f"Reasoning parser: {reasoning}. Tool-call parser: {tools}." in caplog.text
    assert [each is None for each in chosen] == [reasoning == "none", tools == "none"]


def test_arguments_are_text_only_for_a_template_that_does_not_encode_them():
    registry = Registry.discover()
    for use, as_text in ("['arguments']|tojson", False), ("['arguments'] + ", True):
        _, tools = choose_syntaxes(registry, "none", "auto", R1 + use, {})
        assert tools.arguments_as_text == as_text
