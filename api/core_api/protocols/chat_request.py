"""Requests to OpenAI's /v1/chat/completions, and their conversion to the common chat form."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from core.errors import InvalidRequestError
from core_api.conversation import Conversation
from core_api.errors import Json
from core_api.media import has_images
from core_api.protocols.fields import Effort, Items, Name, RequestModel, either
from core_api.protocols.generation_request import GenerationRequest
from core_api.tools import Tool, ToolConfig, custom_arguments

_Budget = Annotated[int | None, Field(ge=0)]


class Message(RequestModel):
    """One message of a chat. Extra fields, such as `tool_calls`, are passed on to the template."""

    model_config = ConfigDict(extra="allow")
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | Items[Json] | None, either("text or a list of parts")] = None

    def to_chat(self, index: int) -> Json:
        if self.content is None and self.role not in ("assistant", "function"):
            raise InvalidRequestError(f"messages.{index}.content is required.", "messages")
        message = {"role": self.role, "content": self.content, **(self.model_extra or {})}
        if isinstance(calls := message.get("tool_calls"), list):
            message["tool_calls"] = [*map(_as_function_call, calls)]
        return message


def _as_function_call(call: Any) -> Any:
    if not (isinstance(call, dict) and isinstance(custom := call.get("custom"), dict)):
        return call
    arguments = custom_arguments(custom.get("input", ""))
    return {"id": call.get("id"), "function": {"name": custom.get("name"), "arguments": arguments}}


class Function(RequestModel):
    """The definition of a function that the model may call."""

    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class Grammar(RequestModel):
    """The grammar of a custom tool's input."""

    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class InputFormat(Grammar):
    """The format of a custom tool's input. Chat nests its grammar; Responses does not."""

    type: Literal["text", "grammar"] = "text"
    grammar: Grammar | None = None


class Custom(RequestModel):
    """The definition of a tool whose input is free text."""

    name: Name
    description: str | None = None
    format: InputFormat = InputFormat()

    def tool(self) -> Tool:
        grammar = self.format.grammar or self.format
        syntax = "Lark grammar" if grammar.syntax == "lark" else "regular expression"
        return Tool.custom(self.name, self.description, syntax, grammar.definition)


class ChatTool(RequestModel):
    """An entry of `tools`, or a `tool_choice` that names one."""

    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    def tool(self, param: str) -> Tool:
        if not (definition := self.function if self.type == "function" else self.custom):
            raise InvalidRequestError(f"{param}.{self.type} is required.", param.partition(".")[0])
        return definition.tool()


class AllowedTools(RequestModel):
    """The tools that the model may call now, out of all that it sees."""

    mode: Literal["auto", "required"]
    tools: Items[ChatTool]


class AllowedChoice(RequestModel):
    """A `tool_choice` that allows only some of the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ReasoningOptions(RequestModel):
    """OpenRouter's `reasoning`."""

    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: _Budget = None
    exclude: bool = False


class ThinkingOptions(RequestModel):
    """`thinking`, as DeepSeek's and Anthropic's APIs have it."""

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: _Budget = None


class Chat(RequestModel):
    """The fields that make up a chat prompt. /tokenize takes them too."""

    messages: Items[Message]
    tools: Items[ChatTool] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | AllowedChoice | ChatTool,
        either('"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'),
    ] = "auto"
    parallel_tool_calls: bool = True
    functions: Items[Function] = []  # OpenAI's forms before tools and tool_choice
    function_call: Annotated[
        Literal["auto", "none"] | Function, either('"auto", "none" or {"name": ...}')
    ] = "auto"
    documents: Items[Json] = []
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: Annotated[
        ThinkingOptions | None,
        BeforeValidator(
            lambda on: {"type": "enabled" if on else "disabled"} if isinstance(on, bool) else on
        ),
    ] = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: Any = None

    def conversation(self) -> Conversation:
        messages = [message.to_chat(index) for index, message in enumerate(self.messages)]
        if self.mm_processor_kwargs and any(map(has_images, messages)):
            problem = "mm_processor_kwargs is set for the whole server, by --mm-processor-kwargs."
            raise InvalidRequestError(problem, "mm_processor_kwargs")
        return Conversation(
            messages,
            self._tool_config(),
            self._effort(),
            self.chat_template_kwargs | ({"documents": self.documents} if self.documents else {}),
            self.add_generation_prompt,
            self.continue_final_message,
        )

    def _effort(self) -> str | None:
        mode = self.thinking and self.thinking.type
        if mode == "disabled" or self.reasoning.enabled is False:
            return "none"
        asked = mode or self.reasoning.enabled or self.reasoning.max_tokens
        return self.reasoning_effort or self.reasoning.effort or ("medium" if asked else None)

    def _tool_config(self) -> ToolConfig:
        if self.functions and self.tools:
            raise InvalidRequestError("functions and tools conflict. Keep tools.", "functions")
        if self.functions or isinstance(self.function_call, Function):
            functions, call = [each.tool() for each in self.functions], self.function_call
            if isinstance(call, str):
                return ToolConfig(functions, call, parallel=False)
            return ToolConfig(functions, "required", call.name, parallel=False)
        tools = [each.tool(f"tools.{index}") for index, each in enumerate(self.tools)]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return ToolConfig(tools, choice, None, parallel)
        if isinstance(choice, ChatTool):
            return ToolConfig(tools, "required", choice.tool("tool_choice").name)
        allowed = frozenset(each.tool("tool_choice").name for each in choice.allowed_tools.tools)
        return ToolConfig(tools, choice.allowed_tools.mode, None, parallel, allowed)


class ChatRequest(GenerationRequest, Chat):
    """The body of a chat completion request."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = GenerationRequest.unsupported | {
        "echo": (False,),
        "add_special_tokens": (False,),
    }

    max_tokens: int | None = Field(default=None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0)
    include_reasoning: bool = True
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude

    @property
    def thinking_budget(self) -> int | None:
        nested = self.thinking.budget_tokens if self.thinking else None
        budgets = (self.thinking_token_budget, self.reasoning.max_tokens, nested)
        return min((budget for budget in budgets if budget is not None), default=None)
