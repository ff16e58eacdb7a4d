"""Tools, calls and documents as plain text, for chat templates that have no place for them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from core.parsers import Layout

Tool = Mapping[str, Any]

_EXAMPLE = {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}, "text": '{"PARAMETER": "VALUE"}'}


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def describe_tools(tools: Sequence[Tool], layout: Layout) -> str:
    listing = "\n".join(dumps(tool.get("function", tool)) for tool in tools)
    example = write_calls([_EXAMPLE], layout)
    return f"You can call these tools:\n{listing}\n\nTo call one, answer with:\n{example}"


def explain_calls(layout: Layout) -> str:
    return f"When a tool is needed, answer only with:\n{write_calls([_EXAMPLE], layout)}"


def write_calls(calls: Sequence[Mapping[str, Any]], layout: Layout) -> str:
    """Write calls as the model itself would."""
    each = (
        layout.head(call["name"])
        + (layout.write(call["arguments"]) if layout.write else call["text"])
        + layout.tail
        for call in calls
    )
    return layout.begin + layout.between.join(each) + layout.end


def describe_result(content: str) -> str:
    return f"The tool returned:\n{content}"


def describe_documents(documents: Sequence[Mapping[str, Any]]) -> str:
    return "You can draw on these documents:\n" + "\n".join(map(dumps, documents))


def fold_into_text(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the document with its title, and any other field but its id, as lines of its text."""
    lines = [f"{key}: {value}" for key, value in document.items() if key not in ("doc_id", "text")]
    return {**document, "text": "\n".join([*lines, str(document.get("text", ""))])}
