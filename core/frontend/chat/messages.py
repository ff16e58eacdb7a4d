"""Checks a client's messages, and puts them in the one form that the other modules work on."""

import json
from collections.abc import Mapping
from typing import Any

from core.errors import InvalidRequestError
from core.frontend.tools import dumps

Message = Mapping[str, Any]
Turn = dict[str, Any]
"""A checked message. Its `content` is a string. Each of its `tool_calls` has an `id`, a `name`,
`arguments` as a dict, and the same as JSON `text`."""

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
"""Clients and templates each use one of these, so a turn has its reasoning under all of them."""
_MAX_DEPTH = 64


def to_turn(message: Message) -> Turn:
    """Check a message in OpenAI's chat format. Keys that Core does not know are kept."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError('Each message needs a "role" and a "content".', "messages")
    turn = {key: value for key, value in message.items() if value is not None}
    turn["content"] = "\n".join(
        filter(None, map(_text, (turn.get("content"), turn.get("refusal"))))
    )
    if turn["role"] == "function":  # OpenAI's form before tools
        turn["role"] = "tool"

    thoughts = [turn.pop(key, None) for key in REASONING_KEYS]
    if reasoning := _text(next(filter(None, thoughts), "")):
        turn |= dict.fromkeys(REASONING_KEYS, reasoning)

    calls = turn.pop("tool_calls", None) or []
    if not isinstance(calls, list | tuple):
        raise InvalidRequestError("tool_calls should be a list.", "messages")
    if legacy := turn.pop("function_call", None):
        calls = [*calls, {"function": legacy}]
    if calls and turn["role"] != "assistant":
        raise InvalidRequestError("Only an assistant's message may have tool calls.", "messages")
    return turn | {"tool_calls": [*map(_call, calls)]} if calls else turn


def _text(content: Any) -> str:
    if not content or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    texts = [p.get("text", p.get("refusal")) if isinstance(p, Mapping) else None for p in parts]
    if not all(isinstance(text, str) for text in texts):
        part = parts[[isinstance(text, str) for text in texts].index(False)]
        kind = str(part.get("type") if isinstance(part, Mapping) else type(part).__name__)[:50]
        problem = f"Only text and images are supported, not a part of the type {kind!r}."
        raise InvalidRequestError(problem, "messages")
    return "\n".join(map(str, texts))


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        problem = 'Each of tool_calls needs a "function" with a "name" and "arguments".'
        raise InvalidRequestError(problem, "messages")
    given = function.get("arguments") or {}
    text = given if isinstance(given, str) else dumps(given)
    try:
        arguments = json.loads(text)
        dumps(arguments).encode()  # fails on an escape for half a surrogate pair
    except (ValueError, RecursionError):
        arguments = None
    # Templates need a dict, even if the call was cut short, and they recurse into it.
    if not isinstance(arguments, dict) or _is_too_deep(arguments):
        arguments = {"arguments": text}
    return {"id": str(call.get("id") or ""), "name": name, "arguments": arguments, "text": text}


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [item for n in nested for item in (n.values() if isinstance(n, dict) else n)]
        if not level:
            return False
    return True
