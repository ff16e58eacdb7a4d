"""Responses for OpenAI's /v1/responses."""

import itertools
import time
import uuid

from core import CompletionOutput
from core_api.conversation import TurnParser
from core_api.errors import ApiError, Json
from core_api.generation import OutputStream
from core_api.http_response import named_sse_event
from core_api.protocols.blocks import Block, BlocksBuilder

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


def _status(last: CompletionOutput | None) -> str:
    return "incomplete" if last and last.finish_reason == "length" else "completed"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


class ResponsesBuilder(BlocksBuilder):
    """Formats a generation as a Responses API object, or as its stream of events."""

    def __init__(
        self, generation: OutputStream, stream: bool, parser: TurnParser, echoed: Json
    ) -> None:
        super().__init__(generation, stream, parser)
        self._id, self._sequence = uuid.uuid4().hex, itertools.count()
        self._envelope = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            "error": None,
            **echoed,
        }

    def response_body(self, last: CompletionOutput | None) -> Json:
        status = _status(last) if last else "in_progress"
        items = [
            self._item(b, status if b is self.blocks[-1] else "completed") for b in self.blocks
        ]
        return self._envelope | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": items,
            "usage": self._usage() if last else None,
        }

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
        return self._item_event(block, f"{_EVENT_NAMES[block.kind]}.delta", delta=text)

    def block_end_events(self, block: Block, last: CompletionOutput | None) -> bytes:
        done = f"{_EVENT_NAMES[block.kind]}.done"
        if block.kind == "call":
            events = self._item_event(block, done, name=block.name, arguments=block.text)
        else:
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
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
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
