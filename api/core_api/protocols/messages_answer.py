"""Anthropic's /v1/messages: its answers."""

import uuid
from contextlib import suppress

import msgspec

from core import CompletionOutput
from core_api.conversation import Turn
from core_api.errors import ApiError, Json
from core_api.protocols.blocks import Block, Blocks
from core_api.replies import named_event
from core_api.run import Run

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = {}
    with suppress(msgspec.MsgspecError, RecursionError):  # it has only begun, or was cut short
        arguments = msgspec.json.decode(block.text, type=dict)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


class MessageAnswer(Blocks):
    def __init__(self, run: Run, stream: bool, turn: Turn, model: str, max_tokens: int) -> None:
        super().__init__(run, stream, turn)
        self._max_tokens = max_tokens
        self._envelope = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "model": model}

    def body(self, last: CompletionOutput | None) -> Json:
        message = {"role": "assistant", "content": [*map(_content, self.blocks)]}
        return self._envelope | message | self._ending(last) | {"usage": self._usage()}

    def begin(self) -> bytes:
        return named_event("message_start", message=self.body(None))

    def open(self, block: Block) -> bytes:
        return named_event("content_block_start", index=block.index, content_block=_content(block))

    def extend(self, block: Block, text: str) -> bytes:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return named_event("content_block_delta", index=block.index, delta=delta)

    def close(self, block: Block, last: CompletionOutput | None) -> bytes:
        return named_event("content_block_stop", index=block.index)

    def end(self, last: CompletionOutput) -> bytes:
        delta = named_event("message_delta", delta=self._ending(last), usage=self._usage())
        return delta + named_event("message_stop")

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", error=error.anthropic()["error"])

    def _ending(self, last: CompletionOutput | None) -> Json:
        reason, sequence = None, None
        if last and last.finish_reason == "length":
            reached = self.run.generated >= self._max_tokens
            reason = "max_tokens" if reached else "model_context_window_exceeded"
        elif last and isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        elif last:
            reason = "tool_use" if self.turn.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Here the input leaves out what was read from the cache."""
        return {
            "input_tokens": self.run.prompt_tokens - self.run.cached_tokens,
            "cache_read_input_tokens": self.run.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.run.generated,
        }
