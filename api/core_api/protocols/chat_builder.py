"""Responses for OpenAI's /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Callable
from typing import ClassVar

from core import AsyncLLM, Logprob
from core.parsers import CallArguments, CallStart, Content, Event, Reasoning
from core_api.conversation import TurnParser
from core_api.errors import Json
from core_api.generation import ChoiceDelta, OutputStream
from core_api.protocols.blocks import to_blocks
from core_api.protocols.chat_request import ChatRequest
from core_api.protocols.choices import ChoicesBuilder, finite
from core_api.tools import Tool


def _tool_call(tool: Tool, text: str, call_id: str | None) -> Json:
    """With no id, this is a later part of a streamed call, which has only the text."""
    kind, key = ("custom", "input") if tool.kind == "custom" else ("function", "arguments")
    if call_id is None:
        return {kind: {key: text}}
    return {"id": call_id, "type": kind, kind: {"name": tool.name, key: text}}


def _reasoning_fields(text: str) -> Json:
    """Reasoning is sent twice: under vLLM's field name, and under DeepSeek's."""
    return {"reasoning": text, "reasoning_content": text}


class ChatBuilder(ChoicesBuilder):
    """Formats a generation as a chat completion, or as its stream of chunks."""

    id_prefix, object_name, chunk_object_name = (
        "chatcmpl",
        "chat.completion",
        "chat.completion.chunk",
    )
    first_chunk: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
    has_one_prompt = True
    _request: ChatRequest

    def __init__(
        self,
        llm: AsyncLLM,
        request: ChatRequest,
        model: str,
        generation: OutputStream,
        new_parser: Callable[[], TurnParser],
    ) -> None:
        super().__init__(llm, request, model, generation)
        self._parsers = defaultdict[int, TurnParser](new_parser)
        self._called = defaultdict[int, list[Tool]](list)  # in a stream, by choice

    def reasoning_tokens(self) -> int:
        return sum(parser.reasoning_tokens for parser in self._parsers.values())

    def content(self, delta: ChoiceDelta) -> list[Json]:
        parser, output = self._parsers[delta.index], delta.output
        events = parser.parse(output)
        if not self._request.shows_reasoning:
            events = [event for event in events if not isinstance(event, Reasoning)]
        if self.stream:
            changes = [self._delta_fields(delta.index, event) for event in events] or [
                {"content": ""}
            ]
            parts: list[Json] = [{"delta": change, "logprobs": None} for change in changes]
        else:
            parts = [{"message": self._message(parser, events), "logprobs": None}]
        if output.logprobs is not None:
            scored = zip(output.token_ids, output.logprobs, strict=True)
            parts[-1]["logprobs"] = {"content": [self._token_logprobs(*each) for each in scored]}
        cut_short = isinstance(output.stop_reason, str)
        if output.finish_reason == "stop" and parser.num_calls and not cut_short:
            parts[-1]["finish_reason"] = (
                "function_call" if self._request.functions else "tool_calls"
            )
        return parts

    def _delta_fields(self, index: int, event: Event) -> Json:
        parser, called = self._parsers[index], self._called[index]
        match event:
            case Content(text):
                return {"content": text}
            case Reasoning(text):
                return _reasoning_fields(text)
            case CallStart(name):
                called.append(parser.tool(name))
                call = _tool_call(called[-1], "", parser.call_id())
            case CallArguments(text):
                call = _tool_call(called[-1], text, None)
        if self._request.functions:
            return {"function_call": call["function"]}
        return {"tool_calls": [{"index": len(called) - 1, **call}]}

    def _message(self, parser: TurnParser, events: list[Event]) -> Json:
        blocks = to_blocks(parser, events)
        text = "".join(block.text for block in blocks if block.kind == "text")
        message: Json = {"role": "assistant", "content": text or (None if parser.num_calls else "")}
        if reasoning := "".join(block.text for block in blocks if block.kind == "reasoning"):
            message |= _reasoning_fields(reasoning)
        calls = [
            _tool_call(block.tool, block.text, block.call_id) for block in blocks if block.tool
        ]
        if calls and self._request.functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        return message

    def _token_logprobs(self, token: int, position: dict[int, Logprob]) -> Json:
        def entry(token: int) -> Json:
            assert self._tokenizer  # there is no chat without one
            score, data = position[token], self._tokenizer.token_bytes(token)
            as_id = self._request.return_tokens_as_token_ids
            return {
                "token": f"token_id:{token}" if as_id else score.decoded_token,
                "logprob": finite(score.logprob),
                "bytes": [*data],
            }

        top = self._request.top_logprobs
        ranked = sorted(position, key=lambda i: (position[i].rank, i))[:top]
        return entry(token) | {"top_logprobs": [*map(entry, ranked)]}
