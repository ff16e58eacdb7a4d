"""Responses for OpenAI's /v1/responses."""

import itertools
import time
from collections.abc import Callable

from core import CompletionOutput
from core_api.conversation import TurnParser
from core_api.errors import ApiError, Json
from core_api.generation import OutputStream
from core_api.http_response import named_sse_event
from core_api.protocols.blocks import Block, BlocksBuilder
from core_api.response_store import new_response_id
from core_api.tools import Tool

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", "search": "ts"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}


def _kind(block: Block) -> str:
    return block.tool.kind if block.tool else block.kind


def _status(last: CompletionOutput | None) -> str:
    return "incomplete" if last and last.finish_reason in ("length", "abort") else "completed"


def _call(block: Block, tool: Tool) -> Json:
    if tool.kind == "search":
        return {"type": "tool_search_call", "execution": "client", "arguments": block.arguments}
    names = {"name": tool.client_name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if tool.kind == "custom":
        return {"type": "custom_tool_call", **names, "input": block.text}
    return {"type": "function_call", **names, "arguments": block.text}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


class ResponsesBuilder(BlocksBuilder):
    """Formats a generation as a Responses API object, or as its stream of events."""

    def __init__(
        self,
        generation: OutputStream,
        stream: bool,
        parser: TurnParser,
        echoed: Json,
        store: Callable[[Json], bool] | None,
    ) -> None:
        """`store` is given the finished response, and says whether it kept it."""
        super().__init__(generation, stream, parser)
        self._id, self._sequence = new_response_id(), itertools.count()
        self._store = store
        self._envelope = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "store": store is not None,
            "error": None,
            **echoed,
        }

    def response_body(self, last: CompletionOutput | None) -> Json:
        status = _status(last) if last else "in_progress"
        items = [
            self._item(b, status if b is self.blocks[-1] else "completed") for b in self.blocks
        ]
        body = self._envelope | {
            "status": status,
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": items,
            "usage": self._usage() if last else None,
        }
        return body | {"store": self._store(body)} if last and self._store else body

    def start_events(self) -> bytes:
        body = self.response_body(None)
        return self._event("created", response=body) + self._event("in_progress", response=body)

    def block_start_events(self, block: Block) -> bytes:
        item = self._item(block, "in_progress")
        if "content" in item:
            item["content"] = []
        added = self._event("output_item.added", output_index=block.index, item=item)
        if block.kind == "call":
            return added
        return added + self._item_event(block, "content_part.added", part=_part(block))

    def block_delta_events(self, block: Block, text: str) -> bytes:
        name = _EVENT_NAMES.get(_kind(block))  # a search has no events of its own
        return self._item_event(block, f"{name}.delta", delta=text) if name else b""

    def block_end_events(self, block: Block, last: CompletionOutput | None) -> bytes:
        done, tool, events = f"{_EVENT_NAMES.get(_kind(block))}.done", block.tool, b""
        if tool and tool.kind == "function":
            events = self._item_event(block, done, name=tool.client_name, arguments=block.text)
        elif tool and tool.kind == "custom":
            events = self._item_event(block, done, input=block.text)
        elif not tool:
            events = self._item_event(block, done, text=block.text)
            events += self._item_event(block, "content_part.done", part=_part(block))
        item = self._item(block, _status(last))
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def end_events(self, last: CompletionOutput) -> bytes:
        return self._event(_status(last), response=self.response_body(last))

    def error_event(self, error: ApiError) -> bytes:
        start = b"" if self.generation.generated else self.start_events()
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return start + self._event("failed", response=self.response_body(None) | failed)

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[_kind(block)]}_{self._id.removeprefix('resp_')}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.tool:
            return {**item, "call_id": block.call_id, **_call(block, block.tool)}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}

    def _event(self, kind: str, **body: object) -> bytes:
        return named_sse_event(f"response.{kind}", sequence_number=next(self._sequence), **body)

    def _item_event(self, block: Block, kind: str, **body: object) -> bytes:
        body |= {} if block.kind == "call" else {"content_index": 0}
        body |= {"logprobs": []} if kind.startswith("output_text") else {}
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **body)

    def _usage(self) -> Json:
        generation = self.generation
        return {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": generation.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": generation.generated,
            "output_tokens_details": {"reasoning_tokens": self.parser.reasoning_tokens},
            "total_tokens": generation.prompt_tokens + generation.generated,
        }
