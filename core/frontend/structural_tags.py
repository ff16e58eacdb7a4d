"""Translates vLLM's `structural_tag`, which constrains only parts of an output, into Lark."""

import json
from collections.abc import Mapping
from typing import Any

from core.parsers import json_rule, spell, text_until

_ANY_TEXT = None
_Piece = str | tuple[str] | None
"""Exact text, a Lark expression in a tuple, or `_ANY_TEXT`."""


def structural_tag_grammar(text: str, added_tokens: Mapping[str, int]) -> str:
    """Take the JSON of either form: `structures` with `triggers`, or a `format`.

    Raises ValueError or TypeError if it is malformed.
    """
    tag, translator = json.loads(text), _Translator(added_tokens)
    try:
        if "format" not in tag:
            contents = (
                {"type": "json_schema", "json_schema": s["schema"]} for s in tag["structures"]
            )
            tags = [s | {"content": c} for s, c in zip(tag["structures"], contents, strict=True)]
            tag = {"format": {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}}
        start = translator.expression(translator.pieces(tag["format"]))
    except (KeyError, AttributeError) as error:
        raise ValueError(f"a part of the structural tag is missing or malformed: {error}") from None
    return "\n".join([f"start: {start}", *translator.rules])


class _Translator:
    """Turns formats into Lark expressions, and collects the rules that they refer to."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self.rules: list[str] = []

    def pieces(self, format_: Mapping[str, Any]) -> list[_Piece]:
        from llguidance import regex_to_lark

        match format_["type"]:
            case "const_string":
                return [_text(format_["value"])]
            case "any_text" if not format_.get("excludes"):
                return [_ANY_TEXT]
            case "json_schema":
                schema = format_["json_schema"]
                return [(json_rule({} if schema is True else schema),)]
            case "regex":
                return [(f"/{regex_to_lark(format_['pattern'], '')}/",)]
            case "sequence":
                return [piece for each in format_["elements"] for piece in self.pieces(each)]
            case "tag":
                return self._tag(format_)
            case "or":
                return [(self._either([*map(self.pieces, format_["elements"])]),)]
            case "tags_with_separator":
                return [(self._separated(format_),)]
            case "triggered_tags" if not format_.get("excludes"):
                return [(self._triggered(format_),)]
        raise ValueError(f"the format {format_['type']!r} is not supported, or not with excludes")

    def expression(self, pieces: list[_Piece]) -> str:
        """Any text runs up to the exact text that follows it."""
        pieces, parts = [piece for piece in pieces if piece != ""], []
        while pieces:
            piece = pieces.pop(0)
            if piece is not _ANY_TEXT:
                parts.append(piece[0] if isinstance(piece, tuple) else self._spell(piece))
            elif not pieces:
                parts.append("/(?s:.*)/")
            elif isinstance(end := pieces.pop(0), str):
                parts.append(self._until(end))
            else:
                raise ValueError("any_text must come last, or before a const_string or a tag")
        return " ".join(parts) or '""'

    def _tag(self, tag: Mapping[str, Any], already_read: str = "") -> list[_Piece]:
        begin = _text(tag["begin"]).removeprefix(already_read)
        return [begin, *self.pieces(tag["content"]), _text(tag["end"])]

    def _either(self, alternatives: list[list[_Piece]]) -> str:
        if not alternatives:
            raise ValueError("a list of tags or elements is empty")
        return self._rule(" | ".join(map(self.expression, alternatives)))

    def _separated(self, format_: Mapping[str, Any]) -> str:
        one = self._either([*map(self._tag, format_["tags"])])
        separator = self._spell(_text(format_["separator"]))
        more = "" if format_.get("stop_after_first") else f"({separator} {one})*"
        return f"({one} {more}){'' if format_.get('at_least_one') else '?'}"

    def _triggered(self, format_: Mapping[str, Any]) -> str:
        """Free text, in which each trigger forces one of the tags that begin with it."""
        tags, triggers = format_["tags"], [*map(_text, format_["triggers"])]
        if not all(triggers) or not all(tag["begin"].startswith(tuple(triggers)) for tag in tags):
            raise ValueError("each tag must begin with a trigger, which may not be empty")
        branches = []
        for trigger in triggers:
            rests = [self._tag(tag, trigger) for tag in tags if tag["begin"].startswith(trigger)]
            branches.append(f"{self._until(trigger)} {self._either(rests)}")
        tagged, free = self._rule(" | ".join(branches)), f"FREE_{len(self.rules)}"
        banned = "".join(f" & ~(/(?s:.*)/ {json.dumps(each)} /(?s:.*)/)" for each in triggers)
        self.rules.append(f"{free}: /(?s:.+)/{banned}")
        once = format_.get("stop_after_first")
        if format_.get("at_least_one"):
            first = self._either([*map(self._tag, tags)])
            return first if once else f"{first} {tagged}* {free}?"
        return f"({tagged} | {free})?" if once else f"{tagged}* {free}?"

    def _spell(self, text: str) -> str:
        return spell(text, self._added_tokens)

    def _until(self, end: str) -> str:
        name = f"until_{len(self.rules)}"
        self.rules.append(text_until(name, end, self._added_tokens))
        return name

    def _rule(self, expression: str) -> str:
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}: {expression}")
        return name


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected a string, not {str(value)[:50]}")
    return value
