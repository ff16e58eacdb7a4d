"""Every tool syntax, against outputs in the form that the models' chat templates give."""
# ruff: noqa: RUF001

import json
import random
import re
from itertools import pairwise

import jsonschema
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from core.frontend.tools import write_calls
from core.parsers import (
    JSON_CALLS,
    CallArguments,
    CallReader,
    CallStart,
    Content,
    OutputParser,
    choose_syntaxes,
    tool_grammar,
)
from core.plugins import Registry
from core_models_common.parsers import (
    gemma,
    glm,
    gpt_oss,
    granite,
    hermes,
    kimi,
    llama,
    minimax,
    mistral,
    pythonic,
    qwen,
)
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


def write_dsml(calls, block="function_calls"):
    def one(key, value):
        if isinstance(value, str):
            return parameter(key, ' string="true"', value)
        return parameter(key, ' string="false"', dumps(value))

    body = "".join(invoke(n, "".join(one(*item) for item in a.items())) for n, a in calls)
    return f"<｜DSML｜{block}>\n{body}</｜DSML｜{block}>"


def tagged(call, parameter, between="", around="{}"):
    """A writer of calls whose strings are bare, and whose other values are JSON."""

    def body(arguments):
        pairs = arguments.items()
        return "".join(parameter.format(k, v if isinstance(v, str) else dumps(v)) for k, v in pairs)

    return lambda calls: around.format(between.join(call.format(n, body(a)) for n, a in calls))


write_qwen = tagged(
    "<tool_call>\n<function={}>\n{}</function>\n</tool_call>",
    "<parameter={}>\n{}\n</parameter>\n",
    "\n",
)
write_glm45 = tagged(
    "<tool_call>{}\n{}</tool_call>", "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", "\n"
)
write_glm47 = tagged(
    "<tool_call>{}{}</tool_call>", "<arg_key>{}</arg_key><arg_value>{}</arg_value>"
)
write_m2 = tagged(
    '<invoke name="{}">\n{}</invoke>\n',
    '<parameter name="{}">{}</parameter>\n',
    around="<minimax:tool_call>\n{}</minimax:tool_call>",
)
NS = "]<]minimax[>["


def write_m3(calls):
    def xml(value):
        if not isinstance(value, dict | list):
            return value if isinstance(value, str) else dumps(value)
        pairs = value.items() if isinstance(value, dict) else [("item", each) for each in value]
        return "".join(f"{NS}<{key}>{xml(each)}{NS}</{key}>" for key, each in pairs)

    body = "".join(f'{NS}<invoke name="{n}">{xml(a)}{NS}</invoke>\n' for n, a in calls)
    return f"{NS}<tool_call>\n{body}{NS}</tool_call>"


def write_gemma(calls):
    def literal(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{k}:{literal(v)}" for k, v in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(literal, value))}]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)

    return "".join(f"<|tool_call>call:{n}{literal(a)}<tool_call|>" for n, a in calls)


def write_python(calls, literal=dumps):
    each = (f"{n}({', '.join(f'{k}={literal(v)}' for k, v in a.items())})" for n, a in calls)
    return f"[{', '.join(each)}]"


def write_kimi(calls):
    body = "".join(
        f"<|tool_call_begin|>functions.{n}:{i}<|tool_call_argument_begin|>{dumps(a)}<|tool_call_end|>"
        for i, (n, a) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{body}<|tool_calls_section_end|>"


HARMONY = ["<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|start|>"]


def write_harmony(calls):
    head = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
    return "<|end|><|start|>assistant".join(head.format(n) + dumps(a) for n, a in calls)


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
    "deepseek_v4": (dsml.V4_CALLS, lambda c: write_dsml(c, "tool_calls"), dsml.CALLS.markers),
    "qwen3_coder": (qwen.CALLS, write_qwen, qwen.CALLS.markers),
    "glm45": (glm.GLM45_CALLS, write_glm45, glm.GLM45_CALLS.markers),
    "glm47": (glm.GLM47_CALLS, write_glm47, glm.GLM47_CALLS.markers),
    "kimi_k2": (kimi.CALLS, write_kimi, kimi.CALLS.markers),
    "minimax_m2": (minimax.M2_CALLS, write_m2, minimax.M2_CALLS.markers),
    "minimax_m3": (minimax.M3_CALLS, write_m3, minimax.M3_CALLS.markers),
    "gemma4": (gemma.CALLS, write_gemma, gemma.CALLS.markers),
    "granite": (granite.CALLS, lambda c: "<|tool_call|>" + write_array(c), ["<|tool_call|>"]),
    "pythonic": (pythonic.CALLS, write_python, pythonic.CALLS.markers),
    "openai": (gpt_oss.CALLS, write_harmony, HARMONY),
}
UNTYPED = ["qwen3_coder", "glm45", "glm47", "minimax_m2", "minimax_m3"]
"""In these, only the schema tells a string from another value."""
ENDS_OF_STRINGS = [
    "</｜DSML｜parameter>",
    "</parameter>",
    "</function>",
    "</arg_value>",
    '<|"|>',
    NS,
]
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
    text = f"{write(CALLS)}</think>```}}]"
    for end in ENDS_OF_STRINGS:
        text = text.replace(end, "")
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
            assert full.startswith(
                re.split(r"(\\n|\])?<|\\n$|\]$", arguments)[0]
            )  # half a tag is text


JUNK = ['"', "\\", "{", "}", "[", "]", ",", ":", ";", " ", "\n", "<", "</think>", "<think>", "§"]
KEYS = st.text("abc_é", min_size=1, max_size=3)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(-1e30, 1e30)
    | st.text(max_size=8).map("s{}".format),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@every_form
@pytest.mark.parametrize("examples", [30, pytest.param(500, marks=pytest.mark.full)])
def test_damaged_output_parses_alike_in_any_chunks_and_loses_nothing(form, examples):
    syntax, write, _ = FORMS[form]
    sample = write(
        [("weather", {"city": "§ \\", "days": [1.5, {"a": "§", "b": None}]}), ("now", {})]
    )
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


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {k: schema_of(v) for k, v in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "items": {"anyOf": [*map(schema_of, value)]}}
    return {"type": "string"} if isinstance(value, str) else {"const": value}


@every_form
@settings(max_examples=15)
@given(arguments=st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_arguments_come_back_equal(form, arguments):
    syntax, write, _ = FORMS[form]
    # In M3's XML an empty array, object and string look alike, so an array cannot mix them.
    assume(form != "minimax_m3" or not re.search(r"\[\]|\{\}", dumps(arguments)[1:]))
    schemas = {"f": schema_of(arguments) if form in UNTYPED else {}}
    layout = syntax.layout({})
    own = write_calls([{"name": "f", "arguments": arguments, "text": dumps(arguments)}], layout)
    for text in (write([("f", arguments)]), own):
        message = parse(text, syntax, schemas)
        assert (message.content, decoded(message)) == ("", [("f", arguments)])


TYPED = {
    "$defs": {"Code": {"type": "string"}},
    "properties": {
        "text": {"type": "string"},
        "code": {"$ref": "#/$defs/Code"},
        "count": {"type": "integer"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "integer"]},
        "on": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "day": {"type": "string", "format": "date"},
    },
}


@pytest.mark.parametrize("form", UNTYPED)
@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("text", text, text) for text in ("1", "null", '"a"', "\n a \n", "")),
        ("code", "007", "007"),
        ("count", "1", 1),
        ("count", "many", "many"),
        ("note", "1", "1"),
        ("note", "null", None),
        ("note", "nullify", "nullify"),
        ("either", "1", 1),
        ("either", "true", "true"),
        ("on", "True", True),
        ("tags", "['a', \"b\"]", ["a", "b"]),
        ("day", '"2024-01-01"', "2024-01-01"),
        ("unknown", "1", 1),
    ],
)
def test_bare_values_take_their_type_from_the_schema(form, key, text, value):
    syntax, write, _ = FORMS[form]
    assert decoded(parse(write([("f", {key: text})]), syntax, {"f": TYPED})) == [
        ("f", {key: value})
    ]


@pytest.mark.parametrize("form", ["gemma4", "pythonic"])
def test_quotes_that_contradict_the_schema_are_overruled(form):
    syntax, write, _ = FORMS[form]
    text = write([("f", {"count": "1", "text": 1, "tags": [2], "either": "1"})])
    expected = {"count": 1, "text": "1", "tags": ["2"], "either": "1"}
    assert decoded(parse(text, syntax, {"f": TYPED})) == [("f", expected)]


@settings(max_examples=30)
@given(arguments=st.dictionaries(KEYS, VALUES, max_size=3))
@pytest.mark.parametrize("literal", [repr, ascii, json.dumps])
def test_pythonic_calls_are_read_as_python_reads_them(literal, arguments):
    message = parse(write_python([("f", arguments)], literal), pythonic.CALLS, {"f": {}})
    assert decoded(message) == [("f", arguments)]


@pytest.mark.parametrize("form", ["gemma4", "pythonic", "minimax_m3"])
def test_endless_nesting_ends_the_call_and_not_the_request(form):
    syntax, write, _ = FORMS[form]
    text = write([("f", {"a": "HERE"})]).replace('<|"|>HERE', "HERE").replace('"HERE', "HERE")
    text = text.replace("HERE", (f"{NS}<a>" if form == "minimax_m3" else "[") * 2000)
    assert events_of([text], syntax, {"f": {}})[0] == CallStart("f")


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
    "typed": TYPED,
    "free": {"type": "object"},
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
    wrong = {"city": "Bern", "days": "x"}
    for calls in (CALLS, [("other", {})], [("weather", {})], [("weather", wrong)]):
        assert not vocabulary.accepts(one, write(calls))
    assert not vocabulary.accepts(many, "")
    assert not vocabulary.accepts(many, write(CALLS).replace("3", "  3"))


@every_form
def test_references_do_not_make_a_grammar_explode(form):
    node = {"properties": {f"p{i}": {"$ref": "#/$defs/Node"} for i in range(20)}}
    schema = {"$defs": {"Node": node}, **node}
    assert len(tool_grammar(FORMS[form][0], {"f": schema}, True, {})) < 200 * len(dumps(schema))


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
        ("qwen3_coder", "<function=now>\n</function>\n</tool_call>", call()),
        (
            "qwen3_coder",
            "<function=f><parameter=a>x</parameter></tool_call>",
            call("f", '{"a": "x"}'),
        ),
        (
            "qwen3_coder",
            write_qwen([("f", {"a": "x"})]).replace("\n</parameter>", ""),
            call("f", '{"a": "x"}'),
        ),
        (
            "qwen3_coder",
            write_qwen([("f", {"a": "</parameter>."})]),
            call("f", '{"a": "</parameter>."}'),
        ),
        ("qwen3_coder", "Write <function=now> for that.", None),
        ("glm45", write_glm47([("f", {"a": 1})]), call("f", '{"a": 1}')),
        ("glm47", write_glm45([("f", {"a": 1})]), call("f", '{"a": 1}')),
        ("glm47", "Write <tool_call> and </tool_call>.", None),
        ("kimi_k2", write_kimi([("made_up", {})]).replace("functions.", " "), call("made_up")),
        (
            "minimax_m3",
            write_m3([("f", {"a": [{"b": 1}, "c"]})]),
            call("f", '{"a": [{"b": 1}, "c"]}'),
        ),
        ("granite", '<tool_call>[{"name": "now"}]', call()),
        ("granite", '[{"name": "now"}]', call()),
        ("granite", "[1] says so.", None),
        (
            "pythonic",
            "<|python_start|>[f(a=(1,), b=None,)]<|python_end|>",
            call("f", '{"a": [1], "b": null}'),
        ),
        ("pythonic", "[weather(for today)] is a link.", None),
        ("pythonic", "[print(a=1)]", None),
        ("openai", " to=functions.now<|channel|>commentary json<|message|>{}<|call|>", call()),
        ("llama3_json", '<|python_start|>{"name": "now", "parameters": {}}<|python_end|>', call()),
    ],
)
def test_variants_that_models_write(form, text, expected):
    assert parse(text, FORMS[form][0], SCHEMAS) == (expected or Message(text))


def test_harmony_has_reasoning_commentary_and_a_call_in_one_turn():
    thought, note = "<|channel|>analysis<|message|>Hm.", "<|channel|>commentary<|message|>Wait."
    called = " to=functions.now<|channel|>commentary json<|message|>{}"
    text = "<|end|><|start|>assistant".join([thought, note, called])
    message = parse(text, gpt_oss.CALLS, SCHEMAS, gpt_oss.THINK)
    assert message == Message("Wait.", [("now", "{}")], "Hm.")


def test_a_reader_takes_a_value_as_json_or_else_as_a_string():
    for text, value in ('["a;"];', '["a;"]'), ("a b;", '"a b"'):
        reader = CallReader({}, (events := []).append)
        reader.feed(text, last=True)
        assert (list(reader.value(";")), events) == ([], [CallArguments(value)])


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
        ("<tool_call> <function=", "none", "qwen3_coder"),
        ("<|start_header_id|>", "none", "none"),
        (LLAMA, "none", "llama3_json"),
        (f"{LLAMA} <tool_call>", "none", "hermes"),
        ("[TOOL_CALLS] [THINK]", "mistral", "mistral"),
        ("<｜Assistant｜> <｜tool▁sep｜> ```json", "none", "deepseek_v3"),
        (R1, "deepseek_r1", "deepseek_v3"),
        ("<｜Assistant｜> thinking <think> <｜tool▁sep｜>", "deepseek_v3", "deepseek_v31"),
        ("<｜Assistant｜> thinking <think> ｜DSML｜ function_calls", "deepseek_v3", "deepseek_v32"),
        ("<｜Assistant｜> <think> ｜DSML｜tool_calls", "deepseek_v4", "deepseek_v4"),
        ("<think> <tool_call> <arg_key>", "qwen3", "glm45"),
        ("<tool_call> <arg_key></arg_key><arg_value>", "none", "glm47"),
        ("<|tool_call_argument_begin|>", "none", "kimi_k2"),
        ("<think> <minimax:tool_call> <invoke name=", "qwen3", "minimax_m2"),
        (f"<mm:think> {NS} <tool_call> <invoke name=", "minimax_m3", "minimax_m3"),
        ("<|channel> <channel|> <|tool_call> <tool_call|>", "gemma4", "gemma4"),
        ("<|channel|>final<|message|> functions.", "openai_gptoss", "openai"),
        ("<|start_of_role|> <|tool_call|> <think> <response></response>", "granite", "granite"),
        ('<|header_start|> "parameters":', "none", "llama4_json"),
        ("<|header_start|> [func_name1(", "none", "llama4_pythonic"),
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
