"""DSML, the tool-call syntax of DeepSeek V3.2."""
# ruff: noqa: RUF001

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from core.parsers import CallReader, Layout, MismatchError, Reading, ToolSyntax, json_rule, spell

_DSML = "｜DSML｜"
_CALLS, _CALLS_END = f"<{_DSML}function_calls>", f"</{_DSML}function_calls>"
_INVOKE, _INVOKE_END = f'<{_DSML}invoke name="', f"</{_DSML}invoke>"
_PARAMETER, _PARAMETER_END = f'<{_DSML}parameter name="', f"</{_DSML}parameter>"
_BARE, _JSON = '" string="true">', '" string="false">'

_KEY = re.compile(r'[^"<>\n]*')
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
# Matches any text, up to and including the "</" of the first closing DSML tag.
_ANY_TEXT = r"([^\/]|\/+[^\/｜])*\/*<\/"

Schema = Mapping[str, Any]


class Dsml(ToolSyntax):
    """Each call is an XML-like element, with a child for each parameter: a bare string, or JSON."""

    markers = (_DSML,)
    openers = (_CALLS, _INVOKE)

    def read(self, reader: CallReader) -> Reading[None]:
        yield from reader.take(_CALLS)
        while True:
            yield from reader.expect(_INVOKE)
            name = yield from reader.name('">')
            yield from reader.expect('">')
            yield from reader.spaces()
            if (yield from reader.peek("{")):
                yield from reader.arguments(name)
            else:
                yield from _read_parameters(reader, name)
            yield from reader.drop(_INVOKE_END)
            if (yield from reader.drop(_CALLS_END)):
                return

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        tokens = {text: added_tokens[text] for text in self.markers if text in added_tokens}
        return Layout(
            lambda name: f'{_INVOKE}{name}">\n',
            tail=f"{_INVOKE_END}\n",
            begin=f"{_CALLS}\n",
            end=_CALLS_END,
            arguments=partial(_parameters_rule, tokens=tokens),
        )


def _read_parameters(reader: CallReader, name: str) -> Reading[None]:
    if not (yield from reader.peek(_PARAMETER, _INVOKE_END)):
        raise MismatchError
    reader.start(name)
    reader.write("{")
    comma = ""
    while (yield from reader.take(_PARAMETER)):
        key = yield from reader.span(_KEY)
        form = yield from reader.expect(_BARE, _JSON, '">')
        reader.write(f"{comma}{_quoted(key)}: ")
        yield from _read_value(reader, form, _declared_types(reader.schemas.get(name, {}), key))
        yield from reader.spaces()
        comma = ", "
    if not (yield from reader.peek(_INVOKE_END, _CALLS_END)):
        raise MismatchError
    reader.write("}")


def _read_value(reader: CallReader, form: str, types: list[Any]) -> Reading[None]:
    """Where the model's `string` attribute contradicts the schema, the schema decides."""
    if form == _JSON:
        bare = types == ["string"] and not (yield from reader.peek('"'))
    else:
        bare = "string" in types or not types
    if not bare:
        yield from reader.value(_PARAMETER_END)
        yield from reader.drop(_PARAMETER_END)
        return
    reader.write('"')
    yield from reader.stream_until(lambda text: reader.write(_quoted(text)[1:-1]), _PARAMETER_END)
    yield from reader.expect(_PARAMETER_END)
    reader.write('"')


def _declared_types(schema: Schema, key: str) -> list[Any]:
    """Return a parameter's declared types. The schema comes from a user, and may have any shape."""
    found: Any = schema
    for step in ("properties", key, "type"):
        found = found.get(step) if isinstance(found, Mapping) else None
    return found if isinstance(found, list) else [found] if found else []


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _parameters_rule(schema: Schema, tokens: Mapping[str, int]) -> str:
    if not _is_separable(schema):
        return f'{json_rule(schema)} "\\n"'
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    rules = [
        f"({_parameter_rule(key, value, definitions, tokens)})"
        + ("" if key in schema.get("required", []) else "?")
        for key, value in schema["properties"].items()
    ]
    return " ".join(rules) or '""'


def _is_separable(schema: Schema) -> bool:
    """Whether each parameter can be constrained on its own. If not, one JSON object is forced."""
    understood = {
        "type",
        "properties",
        "required",
        "additionalProperties",
        *_DEFINITIONS,
        *_ANNOTATIONS,
    }
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= understood
        and not schema.get("additionalProperties")
        and isinstance(properties, Mapping)
        and all(isinstance(each, Mapping) for each in properties.values())
        and all(_KEY.fullmatch(key) for key in properties)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and not _OTHER_REFERENCE.search(json.dumps(schema))
    )


def _parameter_rule(
    key: str, schema: Schema, definitions: Schema, tokens: Mapping[str, int]
) -> str:
    end = f"{_PARAMETER_END}\n"
    constraints = {
        name: constraint for name, constraint in schema.items() if name not in _ANNOTATIONS
    }
    choices = constraints.pop("enum", None)
    if constraints == {"type": "string"} and choices is None:
        # The lexer cannot backtrack, so the lexeme extends to the DSML token or the tag's end.
        if tokens:
            form, value = _BARE, f"/{_ANY_TEXT}/ {spell(end.removeprefix('</'), tokens)}"
        else:
            form, value = _BARE, rf"/{_ANY_TEXT}{_DSML}parameter>\n/"
    elif constraints == {"type": "string"} and _are_bare(choices):
        form, value = _BARE, f"({' | '.join(spell(each + end, tokens) for each in choices)})"
    else:
        form, value = _JSON, f"{json_rule({**schema, **definitions})} {spell(end, tokens)}"
    return f"{spell(_PARAMETER + key + form, tokens)} {value}"


def _are_bare(choices: Any) -> bool:
    if not choices or not isinstance(choices, list):
        return False
    return all(isinstance(each, str) and _DSML not in each for each in choices)


CALLS = Dsml()
