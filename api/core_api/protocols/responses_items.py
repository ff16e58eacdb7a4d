"""The input items of a Responses request, and their conversion to the common chat form."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from core.errors import InvalidRequestError
from core_api.errors import Json
from core_api.media import Part, as_content, media_note
from core_api.protocols.fields import Items, RequestModel, text_as_part
from core_api.protocols.responses_tools import SEARCH_TOOL, AnyTool, flatten
from core_api.tools import custom_arguments, qualified_name


class Text(RequestModel):
    """A text part of an input item."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Refusal(RequestModel):
    """A part of an earlier answer, in which a model declined."""

    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class Image(RequestModel):
    """An image in a message or in a tool's output. One with no URL was uploaded to OpenAI."""

    type: Literal["input_image"]
    image_url: str = ""


class Media(RequestModel):
    """A file or a sound in a tool's output."""

    type: Literal["input_file", "input_audio"]

    @property
    def text(self) -> str:
        return media_note(self.type)


_AS_PART = text_as_part("input_text")
Texts = Annotated[Items[Annotated[Text | Refusal, Field(discriminator="type")]], _AS_PART]


def _join_text(parts: Iterable[Text | Refusal]) -> str:
    return "\n".join(part.text for part in parts)


def _to_part(part: Text | Refusal | Image | Media) -> Part:
    if not isinstance(part, Image):
        return part.text
    return part.model_dump() if part.image_url else media_note(part.type)


class Message(RequestModel):
    """An input item that is a message."""

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        Items[Annotated[Text | Refusal | Image, Field(discriminator="type")]], _AS_PART
    ]

    def chat_content(self) -> Any:
        for image in (part for part in self.content if isinstance(part, Image)):
            if not image.image_url:
                problem = "An input_image needs an image_url. Core keeps no files for a file_id."
                raise InvalidRequestError(problem, "input")
            if self.role == "assistant":
                raise InvalidRequestError("An assistant's message takes no input_image.", "input")
        return as_content(map(_to_part, self.content))


class Thoughts(RequestModel):
    """An input item that holds the reasoning of an earlier turn."""

    type: Literal["reasoning"]
    content: Texts = []
    summary: Texts = []


class Call(RequestModel):
    """An input item that holds a function call of an earlier turn."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str

    def function(self) -> Json:
        return {"name": qualified_name(self.namespace, self.name), "arguments": self.arguments}


class CustomCall(RequestModel):
    """An input item that holds an earlier call of a custom tool."""

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str

    def function(self) -> Json:
        name = qualified_name(self.namespace, self.name)
        return {"name": name, "arguments": custom_arguments(self.input)}


class SearchCall(RequestModel):
    """An input item that holds an earlier search for tools."""

    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: Any = {}

    def function(self) -> Json:
        return {"name": SEARCH_TOOL, "arguments": json.dumps(self.arguments, ensure_ascii=False)}


class Result(RequestModel):
    """An input item that holds the result of a call."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Annotated[Items[Annotated[Text | Image | Media, Field(discriminator="type")]], _AS_PART]

    def chat_content(self) -> Any:
        return as_content(map(_to_part, self.output))


class SearchResult(RequestModel):
    """An input item with the tools that a search found. They are defined at this point."""

    type: Literal["tool_search_output"]
    call_id: str = ""
    tools: Items[AnyTool]

    def chat_content(self) -> str:
        return "\n".join(tool.definition() for tool in flatten(self.tools)) or "No tool was found."


class AdditionalTools(RequestModel):
    """An input item that adds to the request's tools."""

    type: Literal["additional_tools"]
    tools: Items[AnyTool]


class Reference(RequestModel):
    """An input item that stands for an output item of a stored response."""

    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}


Item = Annotated[
    Message
    | Thoughts
    | Call
    | CustomCall
    | SearchCall
    | Result
    | SearchResult
    | AdditionalTools
    | Reference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


def to_chat(items: Iterable[Item]) -> list[Json]:
    """Convert to OpenAI's chat format, merging a turn's reasoning, text and call items."""
    messages: list[Json] = []
    texts: dict[tuple[int, str], list[str]] = {}  # by a message's index and key; joined only once

    def assistant_turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    def append(key: str, text: str) -> None:
        assistant_turn()
        texts.setdefault((len(messages) - 1, key), []).append(text)

    for item in items:
        if isinstance(item, Result | SearchResult):
            content = item.chat_content()
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif isinstance(item, Call | CustomCall | SearchCall):
            call = {"id": item.call_id, "type": "function", "function": item.function()}
            assistant_turn().setdefault("tool_calls", []).append(call)
        elif isinstance(item, Thoughts):
            if text := _join_text(item.content or item.summary):
                append("reasoning", text)
        elif isinstance(item, Message) and item.role == "assistant":
            append("content", item.chat_content())
        elif isinstance(item, Message):
            messages.append({"role": item.role, "content": item.chat_content()})
    for (index, key), pieces in texts.items():
        messages[index][key] = "\n".join(filter(None, pieces))
    return messages
