"""The tools of a Responses request, and their conversion to the common form."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from core_api.errors import Json
from core_api.protocols.chat_request import Custom, Function
from core_api.protocols.fields import Items, Name, RequestModel
from core_api.tools import Tool, qualified_name

SEARCH_TOOL = "tool_search"


class Loadable(RequestModel):
    """The fields that say when, and by whom, a tool may be called."""

    defer_loading: bool = False
    allowed_callers: Items[str] = ["direct"]


class FunctionTool(Function, Loadable):
    """A function in `tools`."""

    type: Literal["function"]


class CustomTool(Custom, Loadable):
    """A tool in `tools` whose input is free text, such as Codex's apply_patch."""

    type: Literal["custom"]


class Namespace(RequestModel):
    """A named group of tools, such as those of one MCP server."""

    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class SearchTool(RequestModel):
    """The tool with which the model has the client load deferred tools."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: Json | None = None


class HostedTool(RequestModel):
    """A tool that OpenAI's servers would run, or that only its own models know."""

    type: str


def _kind(tool: Any) -> Any:
    fields = tool if isinstance(tool, dict) else getattr(tool, "__dict__", {})
    kind = fields.get("type")
    client_search = kind == SEARCH_TOOL and fields.get("execution") == "client"
    return kind if client_search or kind in ("function", "custom", "namespace") else "hosted"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[SearchTool, Tag(SEARCH_TOOL)]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_kind),
]


class NamedTool(RequestModel):
    """A `tool_choice` that names a tool, or one of its allowed tools."""

    type: Literal["function", "custom"]
    name: Name
    namespace: str = ""

    @property
    def model_name(self) -> str:
        return qualified_name(self.namespace, self.name)


class AllowedTools(RequestModel):
    """A `tool_choice` that allows only some of the tools."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedTool]


def flatten(entries: Iterable[Any], namespace: str = "") -> Iterator[Tool]:
    """Yield each tool that the model can be offered."""
    for entry in entries:
        if isinstance(entry, SearchTool):
            yield Tool(SEARCH_TOOL, entry.description, entry.parameters, False, "search")
        elif isinstance(entry, Namespace):
            about = entry.description and f"About {entry.name}: {entry.description}"
            for tool in flatten(entry.tools, entry.name):
                description = "\n\n".join(filter(None, [about, tool.description]))
                about = ""  # the first tool says it for them all
                yield replace(tool, description=description)
        elif isinstance(entry, FunctionTool | CustomTool) and "direct" in entry.allowed_callers:
            name = qualified_name(namespace, entry.name)
            yield replace(
                entry.tool(), name=name, namespace=namespace, deferred=entry.defer_loading
            )
