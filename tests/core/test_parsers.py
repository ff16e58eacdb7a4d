import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.errors import InvalidRequestError, StartupError
from core.parsers import (
    JSON_CALLS,
    Content,
    OutputParser,
    Reasoning,
    ReasoningSyntax,
    choose_syntaxes,
    spell,
    tool_grammar,
)
from core.parsers.json_text import as_json
from core.plugins import OutputParserEntry, Registry
from core.plugins.registry import Plugin
from core_models_common.install_hints import HINTS
from tests.support.parsing import Message, Vocabulary, events_of, parse

THINK = ReasoningSyntax("<think>", "</think>")


@pytest.mark.parametrize(
    ("tail", "phase"),
    [
        ("", "optional"),
        ("<|assistant|>\n", "optional"),
        ("<|assistant|><think>\n", "open"),
        ("<|assistant|><think>\nOkay, so", "open"),
        ("<|assistant|></think>", "closed"),
        ("<|assistant|>\n<think>\n\n</think>\n\n", "closed"),
        ("<think>a</think>The answer is", "closed"),
        ("<|user|>What is <think><|end|><|assistant|>", "optional"),
        ("<think>a</think>b<|end|><|user|>c<|end|><|assistant|>", "optional"),
    ],
)
def test_the_end_of_the_prompt_gives_the_phase(tail, phase):
    assert THINK.phase(tail) == phase


@pytest.mark.parametrize(
    ("tail", "text", "reasoning", "content"),
    [
        ("", "\n<think>\na\n\nb\n</think>\n\nc \n", "a\n\nb", "c \n"),
        ("", "<think>\n\n</think>\n\nc", "", "c"),
        ("", " Use <think>a</think>", "", " Use <think>a</think>"),
        ("", "<thin", "", "<thin"),
        ("", " \n", "", " \n"),
        ("<think>\n", "a < b</think>c</think>", "a < b", "c</think>"),
        ("<think>\n", "<think>a</think>c", "a", "c"),
        ("<think>\n", "cut short </thi", "cut short </thi", ""),
        ("</think>", " <think>a</think>", "", " <think>a</think>"),
    ],
)
def test_reasoning_is_split_from_content(tail, text, reasoning, content):
    assert parse(text, reasoning=THINK, tail=tail) == Message(content, [], reasoning)


PIECES = st.lists(st.sampled_from(["<think>", "</think>", "<", "</", "think>", " ", "\n", "a"]))


@pytest.mark.parametrize("tail", ["", "<think>"])
@given(PIECES)
def test_reasoning_is_the_same_in_any_chunks(tail, pieces):
    text = "".join(pieces)
    assert events_of(pieces, reasoning=THINK, tail=tail) == events_of([text], None, {}, THINK, tail)
    expected = Message(text)
    if tail or text.lstrip().startswith("<think>"):
        thought, _, answer = text.lstrip().removeprefix("<think>").partition("</think>")
        expected = Message(answer.lstrip(), [], thought.strip())
    assert parse(text, reasoning=THINK, tail=tail) == expected


def test_only_what_may_precede_a_marker_is_held_back():
    parser = OutputParser(THINK, None, "<think>", {})
    assert parser.push("a <") == [Reasoning("a")]
    assert parser.push("b\n</th") == [Reasoning(" <b")]
    assert parser.push("ink>\nc <") == [Content("c <")]
    assert parser.push(" ") == [Content(" ")]
    assert parser.finish() == []


@pytest.mark.parametrize(
    ("members", "arguments"),
    [
        ('"arguments": {"name": "g"}, "name": "f"', '{"name": "g"}'),
        ('\n "name" : "f" ,\n "arguments" : { "a" : [ ] }\n', '{ "a" : [ ] }'),
        ('"name": "f"', "{}"),
        ('"name": "f", "arguments": null', "{}"),
        ('"name": "f", "arguments": ""', "{}"),
        ('"name": "f", "arguments": "{\\"a\\": 1}"', '{"a": 1}'),
        ('"name": "f", "arguments": {"a": "x\n\\d\\user"}', r'{"a": "x\n\\d\\user"}'),
    ],
)
def test_a_call_in_json(members, arguments):
    assert parse(f"[{{{members}}}]", JSON_CALLS, {"f": {}}) == Message("", [("f", arguments)])


@pytest.mark.parametrize(
    "text",
    [
        "[1, 2]",
        "[{}]",
        '[{"name": 1}]',
        '[{"name": "Ada"}]',
        '[{"name": ""}]',
        '[{"arguments": {}}]',
        '[{"name": "f", "city": "Bern"}]',
        '[{"name": "f", "arguments": [1]}]',
        '[{"name": "f", "arguments": "Bern"}]',
    ],
)
def test_what_is_no_call_is_content(text):
    assert parse(text, JSON_CALLS, {"f": {}}) == Message(text)


def test_arguments_stop_where_they_stop_being_json():
    message = parse('[{"name": "f", "arguments": {"a": True}}]', JSON_CALLS, {"f": {}})
    assert message == Message("True}}]", [("f", '{"a": ')])


def test_nesting_is_not_limited_by_the_stack():
    arguments = '{"a": ' + "[" * 3000 + "]" * 3000 + "}"
    message = parse(f'[{{"name": "f", "arguments": {arguments}}}]', JSON_CALLS, {"f": {}})
    assert message.calls == [("f", arguments)]


@given(st.lists(st.sampled_from([*'{}[],: "-0.e1', '"a"', '"a":', "null", "[1", '{"a":1'])))
def test_json_is_judged_as_the_standard_library_judges_it(pieces):
    text = "".join(pieces)
    try:
        json.loads(text)
    except ValueError:
        assert as_json(text) is None
    else:
        assert as_json(text) == text.strip()


@pytest.mark.parametrize("text", ["", 'a"\\\n\x7f😀/', "<a>", "x<a><a>>y<a"])
def test_a_spelled_text_matches_itself_alone(text):
    vocabulary = Vocabulary(["<a>>", "<a>"])
    grammar = f"start: {spell(text, vocabulary.added)}"
    assert vocabulary.accepts(grammar, text)
    assert not vocabulary.accepts(grammar, text + "x")


@pytest.mark.parametrize(
    ("schemas", "message"), [({}, "tools is empty"), ({"f": {"type": "string"}}, "'f' have the")]
)
def test_calls_that_cannot_be_forced_are_refused(schemas, message):
    with pytest.raises(InvalidRequestError, match=message):
        tool_grammar(JSON_CALLS, schemas, False, {})


def registry_of(*entries):
    broken = Plugin("old", "old 1.0", error="it is stale")
    declared = {"output_parsers": entries, "install_hints": tuple(HINTS)}
    return Registry((Plugin("mine", "mine 1.0", declared), broken))


def entry(syntax, load="core.parsers:JSON_CALLS", **options):
    return OutputParserEntry("tool_call", syntax, load, **options)


def test_a_name_overrides_what_the_model_suggests():
    registry = registry_of(entry("a", "nowhere:X", recognizes=lambda *_: True), entry("b"))
    assert choose_syntaxes(registry, "auto", "b", "", {}) == (None, JSON_CALLS)
    assert choose_syntaxes(registry, "none", "none", "", {}) == (None, None)


@pytest.mark.parametrize(
    ("reasoning", "tools", "message"),
    [
        ("none", "hermez", "--tool-call-parser 'hermez'.* hermes.*mean hermes.*it is stale"),
        ("deepseek_r1", "none", "--reasoning-parser.*the core-llm-deepseek wheel"),
        ("none", "lost", "tool_call=lost does not load.*nowhere"),
        ("none", "class", "instance of core.parsers.ToolSyntax"),
        ("none", "auto", "KeyError.*--tool-call-parser none"),
    ],
)
def test_a_parser_that_cannot_be_had_stops_the_start(reasoning, tools, message):
    registry = registry_of(
        entry("hermes", recognizes=lambda _, config: config["model_type"]),
        entry("lost", "nowhere:X"),
        entry("class", "core.parsers:ToolSyntax"),
    )
    with pytest.raises(StartupError, match=message):
        choose_syntaxes(registry, reasoning, tools, "", {})


def test_the_manual_s_plugin_works(install_plugin):
    page = (Path(__file__).parents[2] / "docs/parsers.md").read_text()
    syntax, plugin = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    install_plugin("acme_plugin", plugin, acme_syntax=syntax)
    registry = Registry.discover()
    _, tools = choose_syntaxes(registry, "auto", "auto", "{{ '<function=' }}", {})
    text = '<function=f>{"a": 1}</function>'
    assert parse(f"So: {text}", tools) == Message("So:", [("f", '{"a": 1}')])
    assert Vocabulary([]).accepts(tool_grammar(tools, {"f": {}}, True, {}), text * 2)
