"""What a tool's JSON schema says about one value, for syntaxes whose arguments are not JSON."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

from core.parsers.json_text import as_json
from core.parsers.lark import json_rule

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment", "deprecated"}
_DEFINITIONS = ("$defs", "definitions")
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_KINDS = {'"': "string", "t": "boolean", "f": "boolean", "n": "null", "[": "array", "{": "object"}
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_MAX_ALTERNATIVES = 256
_MAX_GROWTH = 32
_MAX_PYTHON_LITERAL = 10_000


class ValueSchema:
    """The schema of a tool's arguments, or of one value inside them.

    The schema comes from a user and may have any shape, so no method raises on a malformed one.
    """

    def __init__(self, schema: Any, parent: "ValueSchema | None" = None) -> None:
        self._schema = schema if isinstance(schema, Mapping | bool) else {}
        self._top: ValueSchema = parent._top if parent else self
        root = self._top._schema
        self._root: Mapping[str, Any] = root if isinstance(root, Mapping) else {}
        self._expanded_chars = 0

    @cached_property
    def types(self) -> frozenset[str]:
        """The JSON types that the value may have, with "number" for integers. Empty if unknown."""
        each = [*map(_types_of, self._alternatives)]
        return frozenset().union(*each) if all(each) else frozenset()

    def field(self, key: str) -> Self:
        """Return the schema of an object's member."""
        return self._any_of(
            properties[key]
            if isinstance(properties := each.get("properties"), Mapping) and key in properties
            else each.get("additionalProperties")
            for each in self._alternatives
        )

    def item(self) -> Self:
        """Return the schema of an array's items."""
        return self._any_of(each.get("items") for each in self._alternatives)

    def to_json(self, text: str) -> str:
        """Return a value that the model wrote with no type of its own, as JSON."""
        value = _WORDS.get(text.strip().lower()) or as_json(text) or _from_python(text)
        if value and "string" in self.types:
            kind = _KINDS.get(value[0], "number")
            # A string that a grammar can force only as JSON is the one case that has quotes.
            fits = not self.is_text if kind == "string" else kind in self.types
            value = value if fits else None
        return value or json.dumps(text, ensure_ascii=False)

    @cached_property
    def is_text(self) -> bool:
        """Whether any string is valid."""
        return self._is_choice and any(
            each.keys() <= {"type"} and "string" in _types_of(each) for each in self._alternatives
        )

    @property
    def choices(self) -> list[str]:
        """The valid strings, if the schema lists them and allows nothing else."""
        schema = self._resolved
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        alone = len(schema.keys() - {"type"}) == 1 and schema.get("type", "string") == "string"
        valid = alone and isinstance(listed, list) and all(isinstance(s, str) for s in listed)
        return listed if valid and listed else []

    @property
    def is_boolean(self) -> bool:
        return self._resolved == {"type": "boolean"}

    @property
    def is_list(self) -> bool:
        """Whether an array of any length is valid, if its items are."""
        return self._resolved.keys() == {"type", "items"} and self._resolved["type"] == "array"

    def fields(self, key_pattern: re.Pattern[str]) -> list[tuple[str, Self, bool]] | None:
        """Return an object's keys, their schemas, and whether each is required.

        None means that its members cannot be constrained one by one, or that a key does not match.
        It is also the answer once references have made the schema far larger than it was written.
        """
        schema = self._resolved
        properties, required = schema.get("properties"), schema.get("required", [])
        separable = (
            schema.keys() <= {"type", "properties", "required", "additionalProperties"}
            and schema.get("type", "object") == "object"
            and not schema.get("additionalProperties")
            and isinstance(properties, Mapping)
            and all(isinstance(each, Mapping) for each in properties.values())
            and all(key_pattern.fullmatch(key) for key in properties)
            and isinstance(required, list)
            and all(isinstance(key, str) and key in properties for key in required)
            and not _OTHER_REFERENCE.search(json.dumps(self._schema))
        )
        if not separable or not isinstance(properties, Mapping) or not self._may_expand():
            return None
        return [(k, type(self)(v, self), k in required) for k, v in properties.items()]

    def json_rule(self) -> str:
        """Return a Lark expression for the value as JSON."""
        if not isinstance(self._schema, Mapping):
            return json_rule({} if self._schema else {"allOf": [False]})
        refers = '"$ref"' in json.dumps(self._schema)
        definitions = {key: self._root[key] for key in _DEFINITIONS if refers and key in self._root}
        return json_rule(_constraints(self._schema) | definitions)

    def _may_expand(self) -> bool:
        """Each member that has a reference gets its own copy of the definitions."""
        text, top = json.dumps(self._resolved), self._top
        top._expanded_chars += len(text) + text.count('"$ref"') * top._chars
        return top._expanded_chars <= _MAX_GROWTH * top._chars

    @cached_property
    def _chars(self) -> int:
        return len(json.dumps(self._schema))

    def _any_of(self, schemas: Iterable[Any]) -> Self:
        found = [schema for schema in schemas if isinstance(schema, Mapping)]
        schema = found[0] if len(found) == 1 else {"anyOf": found} if found else {}
        return type(self)(schema, self)

    def _target(self, reference: Any) -> Any:
        found: Any = self._root if str(reference).startswith("#") else None
        for step in str(reference).split("/")[1:]:
            found = found.get(step) if isinstance(found, Mapping) else None
        return found

    @cached_property
    def _resolved(self) -> dict[str, Any]:
        """The constraints, after one reference if that is all that the schema holds."""
        schema = _constraints(self._schema)
        if schema.keys() == {"$ref"} and isinstance(found := self._target(schema["$ref"]), Mapping):
            return schema if _OTHER_REFERENCE.search(json.dumps(found)) else _constraints(found)
        return schema

    @property
    def _is_choice(self) -> bool:
        """Whether a value that fits any one alternative is valid."""
        return self._resolved.keys() <= {"anyOf"} or self._resolved.keys() <= {"type"}

    @cached_property
    def _alternatives(self) -> list[dict[str, Any]]:
        """The schemas that remain once references and combinations are flattened."""
        found: list[dict[str, Any]] = []
        waiting: list[Any] = [self._schema]
        for _ in range(_MAX_ALTERNATIVES):  # references may form a cycle
            if not waiting:
                return found
            schema = _constraints(waiting.pop())
            parts = [p for k in _COMBINATORS if isinstance(schema.get(k), list) for p in schema[k]]
            parts += [self._target(schema["$ref"])] if "$ref" in schema else []
            if _types_of(schema) or not parts:
                found.append(schema)
            else:
                waiting += parts
        return [{}]


def _constraints(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, Mapping):
        return {}
    return {k: v for k, v in schema.items() if k not in _ANNOTATIONS and k not in _DEFINITIONS}


def _types_of(schema: Mapping[str, Any]) -> set[str]:
    if declared := schema.get("type"):
        names = declared if isinstance(declared, list) else [declared]
        return {"number" if name == "integer" else name for name in names if isinstance(name, str)}
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(listed, list):
        return {_TYPES.get(type(value), "object") for value in listed}
    return {"object"} if "properties" in schema else set()


def _from_python(text: str) -> str | None:
    """Some templates show lists and dicts as Python prints them, and models copy that."""
    if len(text) > _MAX_PYTHON_LITERAL or not text.lstrip().startswith(("[", "{")):
        return None
    try:
        return as_json(json.dumps(ast.literal_eval(text.strip()), ensure_ascii=False))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
