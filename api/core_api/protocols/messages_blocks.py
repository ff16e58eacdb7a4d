"""The content blocks of Anthropic's requests, and their conversion to the common chat form."""

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag, model_validator

from core.errors import InvalidRequestError
from core_api import media
from core_api.errors import Json
from core_api.protocols.fields import Effort, Items, RequestModel, text_as_part
from core_api.protocols.messages_builder import read_signature
from core_api.tools import Tool


class Text(RequestModel):
    """A text content block."""

    type: Literal["text"]
    text: str


Texts = Annotated[Items[Text], text_as_part("text")]


def _titled(fields: Mapping[str, str], text: str) -> str:
    return "\n".join([*(f"{name}: {value}" for name, value in fields.items() if value), text])


class TextSource(RequestModel):
    """A document's text, as one string or as blocks."""

    type: Literal["text", "content"]
    data: str = ""
    content: Texts = []


class Document(RequestModel):
    """A block that holds a document of plain text."""

    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        text = self.source.data or "\n".join(part.text for part in self.source.content)
        return _titled({"Document": self.title, "Context": self.context}, text)


class ImageSource(RequestModel):
    """An image's bytes, or where they are."""

    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class Image(RequestModel):
    """A block that holds an image."""

    type: Literal["image"]
    source: ImageSource

    def to_part(self) -> Json:
        source = self.source
        url = source.url if source.type == "url" else f"data:;base64,{source.data}"
        return {"type": "image", "url": url}


class Unreadable(RequestModel):
    """A PDF in a tool's result, or an image there that was uploaded to Anthropic."""

    type: Literal["image", "document"]

    @property
    def text(self) -> str:
        return media.media_note(self.type)


class SearchResult(RequestModel):
    """A block that holds one result of the client's own search."""

    type: Literal["search_result"]
    source: str
    title: str
    content: Texts

    @property
    def text(self) -> str:
        text = "\n".join(part.text for part in self.content)
        return _titled({"Search result": self.title, "Source": self.source}, text)


class ToolReference(RequestModel):
    """A block in a tool's result that loads a deferred tool."""

    type: Literal["tool_reference"]
    tool_name: str


class ToolDefinitions:
    """Gives the text for each `tool_reference` of one conversation, in order.

    A tool is defined only once, or references to a large one could multiply a request's size.
    """

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._defined: set[str] = set()

    def text(self, name: str) -> str:
        if name not in self._tools:
            message = f"A tool_reference names {name[:200]!r}, which is not among the tools."
            raise InvalidRequestError(message, "messages")
        if name in self._defined:
            return f"You can call the tool {name}, which is defined above."
        self._defined.add(name)
        return self._tools[name].definition()


class Thinking(RequestModel):
    """A block that holds the reasoning of an earlier turn."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUse(RequestModel):
    """A block that holds a tool call of an earlier turn."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


def _kind_in_result(block: Any) -> Any:
    if not isinstance(block, dict):
        return "unreadable" if isinstance(block, Unreadable) else getattr(block, "type", None)
    kind, source = block.get("type"), block.get("source")
    held_in = source.get("type") if isinstance(source, dict) else None
    if kind == "image":
        return kind if held_in in ("base64", "url") else "unreadable"
    return "unreadable" if kind == "document" and held_in in ("base64", "url", "file") else kind


_ResultPart = Annotated[
    Annotated[Text, Tag("text")]
    | Annotated[Document, Tag("document")]
    | Annotated[SearchResult, Tag("search_result")]
    | Annotated[ToolReference, Tag("tool_reference")]
    | Annotated[Image, Tag("image")]
    | Annotated[Unreadable, Tag("unreadable")],
    Discriminator(_kind_in_result),
]


class ToolResult(RequestModel):
    """A block that holds the result of a tool call."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"status": ("completed", "failed")}

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[_ResultPart], text_as_part("text")] = []
    is_error: bool = False
    status: str = "completed"

    def to_chat(self, tools: ToolDefinitions) -> Json:
        """A reference becomes the tool's definition here, so the prompt's start stays cached."""
        parts = [
            tools.text(part.tool_name) if isinstance(part, ToolReference) else _to_part(part)
            for part in self.content
        ]
        if self.is_error or self.status == "failed":
            first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, f"Error: {first}")
        return {
            "role": "tool",
            "tool_call_id": self.tool_use_id,
            "content": media.as_content(parts),
        }


Part = Annotated[
    Text | Image | Document | SearchResult | Thinking | ToolUse | ToolResult,
    Field(discriminator="type"),
]


def _to_part(block: Text | Image | Document | SearchResult | Unreadable) -> media.Part:
    return block.to_part() if isinstance(block, Image) else block.text


class TurnConfig(RequestModel):
    """A system message's `output_config`, which applies to the assistant's next turn."""

    effort: Effort | None = None


class Message(RequestModel):
    """One turn of the conversation, as a list of content blocks."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Part], text_as_part("text")]
    clear_at: Literal["next_user_message", "never"] = "never"
    """When a system message stops being shown to the model."""
    output_config: TurnConfig = TurnConfig()

    @model_validator(mode="before")
    @classmethod
    def _system_needs_no_content(cls, body: Any) -> Any:
        is_system = isinstance(body, dict) and body.get("role") == "system"
        return {"content": []} | body if is_system and body.get("output_config") else body

    def is_shown(self, user_follows: bool) -> bool:
        cleared = user_follows and self.clear_at == "next_user_message"
        return self.role != "system" or (bool(self.content) and not cleared)

    def to_chat(self, tools: ToolDefinitions) -> list[Json]:
        """Convert to OpenAI's chat format, in which each tool result is a separate message."""
        results, calls, reasoning = [], [], ""
        for part in self.content:
            if isinstance(part, ToolResult):
                results.append(part.to_chat(tools))
            elif isinstance(part, ToolUse):
                arguments = json.dumps(part.input, ensure_ascii=False)
                function = {"name": part.name, "arguments": arguments}
                calls.append({"id": part.id, "type": "function", "function": function})
            elif isinstance(part, Thinking):
                reasoning += part.thinking or read_signature(part.signature)
        said = (p for p in self.content if isinstance(p, Text | Image | Document | SearchResult))
        message: Json = {"role": self.role, "content": media.as_content(map(_to_part, said))}
        message |= {"tool_calls": calls} if calls else {}
        message |= {"reasoning": reasoning} if reasoning else {}
        return results if results and len(results) == len(self.content) else [*results, message]
