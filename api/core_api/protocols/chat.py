"""/v1/chat/completions."""

from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from core import AsyncLLM, Logprob
from core.errors import InvalidRequestError
from core.parsers import CallArguments, CallStart, Content, Event, Reasoning
from core_api.conversation import Conversation, Turn, converse
from core_api.errors import Json
from core_api.protocols.blocks import gather
from core_api.protocols.choices import Choices, finite
from core_api.protocols.fields import Body, Effort, Items, Name, either
from core_api.protocols.generation import GenerationRequest
from core_api.run import Piece, Run
from core_api.service import Service
from core_api.tools import Offer, Tool


class Message(Body):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | Items[Json] | None, either("text or a list of parts")] = None

    def plain(self, index: int) -> Json:
        if self.content is None and self.role != "assistant":
            raise InvalidRequestError(f"messages.{index}.content is required.", "messages")
        message = {"role": self.role, "content": self.content, **(self.model_extra or {})}
        if thoughts := message.get("reasoning") or message.get("reasoning_content"):
            message |= {"reasoning": thoughts, "reasoning_content": thoughts}
        return message


class Function(Body):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


class Chat(Body):
    """The fields that make up a chat's prompt."""

    messages: Items[Message]
    tools: Items[FunctionTool] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | FunctionTool,
        either('"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        tools, choice = [each.function.tool() for each in self.tools], self.tool_choice
        if isinstance(choice, str):
            offer = Offer(tools, choice, None, self.parallel_tool_calls)
        else:
            offer = Offer(tools, "required", choice.function.name)
        return Conversation(
            [message.plain(index) for index, message in enumerate(self.messages)],
            offer,
            self.reasoning_effort,
            self.chat_template_kwargs,
            self.add_generation_prompt,
            self.continue_final_message,
        )


class ChatRequest(GenerationRequest, Chat):
    max_tokens: int | None = Field(default=None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0)
    include_reasoning: bool = True
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False


async def answer_chat(service: Service, request: ChatRequest) -> Choices:
    model = service.resolve(request.model)
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    order = request.order(logprobs=request.top_logprobs if request.logprobs else None)
    run, new_turn = await converse(service, request.conversation(), order)
    return _Chat(service.llm, request, model, run, new_turn)


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _thoughts(text: str) -> Json:
    """Under vLLM's name and under DeepSeek's."""
    return {"reasoning": text, "reasoning_content": text}


class _Chat(Choices):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    opening: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
    _request: ChatRequest

    def __init__(
        self, llm: AsyncLLM, request: ChatRequest, model: str, run: Run, turn: Callable[[], Turn]
    ) -> None:
        super().__init__(llm, request, model, run)
        self._turns = defaultdict[int, Turn](turn)
        self._calls_sent = defaultdict[int, int](int)

    def reasoning_tokens(self) -> int:
        return sum(turn.reasoning_tokens for turn in self._turns.values())

    def content(self, piece: Piece) -> list[Json]:
        turn, output = self._turns[piece.index], piece.output
        events = turn.read(output)
        if not self._request.include_reasoning:
            events = [event for event in events if not isinstance(event, Reasoning)]
        if self.stream:
            deltas = [self._delta(piece.index, event) for event in events] or [{"content": ""}]
            parts: list[Json] = [{"delta": delta, "logprobs": None} for delta in deltas]
        else:
            parts = [{"message": self._message(turn, events), "logprobs": None}]
        if output.logprobs is not None:
            scored = zip(output.token_ids, output.logprobs, strict=True)
            parts[-1]["logprobs"] = {"content": [self._position(*each) for each in scored]}
        cut_short = isinstance(output.stop_reason, str)
        if output.finish_reason == "stop" and turn.calls and not cut_short:
            parts[-1]["finish_reason"] = "tool_calls"
        return parts

    def _delta(self, index: int, event: Event) -> Json:
        match event:
            case Content(text):
                return {"content": text}
            case Reasoning(text):
                return _thoughts(text)
            case CallStart(name):
                self._calls_sent[index] += 1
                call = _call(self._turns[index].call_id(), name, "")
            case CallArguments(text):
                call = {"function": {"arguments": text}}
        return {"tool_calls": [{"index": self._calls_sent[index] - 1, **call}]}

    def _message(self, turn: Turn, events: list[Event]) -> Json:
        blocks = gather(turn, events)
        text = "".join(block.text for block in blocks if block.kind == "text")
        message: Json = {"role": "assistant", "content": text or (None if turn.calls else "")}
        if thoughts := "".join(block.text for block in blocks if block.kind == "reasoning"):
            message |= _thoughts(thoughts)
        if calls := [_call(b.call_id, b.name, b.text) for b in blocks if b.kind == "call"]:
            message["tool_calls"] = calls
        return message

    def _position(self, token: int, position: dict[int, Logprob]) -> Json:
        def entry(token: int) -> Json:
            assert self._tokenizer  # there is no chat without one
            score, data = position[token], self._tokenizer.token_bytes(token)
            return {
                "token": score.decoded_token,
                "logprob": finite(score.logprob),
                "bytes": [*data],
            }

        top = self._request.top_logprobs
        ranked = sorted(position, key=lambda i: (position[i].rank, i))[:top]
        return entry(token) | {"top_logprobs": [*map(entry, ranked)]}
