"""Responses for Anthropic's /v1/messages."""

import uuid
from contextlib import suppress

import msgspec

from core import CompletionOutput
from core_api.conversation import TurnParser
from core_api.errors import ApiError, Json
from core_api.generation import OutputStream
from core_api.http_response import named_sse_event
from core_api.protocols.blocks import Block, BlocksBuilder

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _content_block(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = {}
    with suppress(msgspec.MsgspecError, RecursionError):  # the arguments are incomplete
        arguments = msgspec.json.decode(block.text, type=dict)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


class MessagesBuilder(BlocksBuilder):
    """Formats a generation as an Anthropic message, or as its stream of events."""

    def __init__(
        self,
        generation: OutputStream,
        stream: bool,
        parser: TurnParser,
        model: str,
        max_tokens: int,
    ) -> None:
        super().__init__(generation, stream, parser)
        self._max_tokens = max_tokens
        self._envelope = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "model": model}

    def response_body(self, last: CompletionOutput | None) -> Json:
        message = {"role": "assistant", "content": [*map(_content_block, self.blocks)]}
        return self._envelope | message | self._stop_fields(last) | {"usage": self._usage()}

    def start_events(self) -> bytes:
        return named_sse_event("message_start", message=self.response_body(None))

    def block_start_events(self, block: Block) -> bytes:
        return named_sse_event(
            "content_block_start", index=block.index, content_block=_content_block(block)
        )

    def block_delta_events(self, block: Block, text: str) -> bytes:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return named_sse_event("content_block_delta", index=block.index, delta=delta)

    def block_end_events(self, block: Block, last: CompletionOutput | None) -> bytes:
        return named_sse_event("content_block_stop", index=block.index)

    def end_events(self, last: CompletionOutput) -> bytes:
        delta = named_sse_event("message_delta", delta=self._stop_fields(last), usage=self._usage())
        return delta + named_sse_event("message_stop")

    def error_event(self, error: ApiError) -> bytes:
        return named_sse_event("error", error=error.anthropic()["error"])

    def _stop_fields(self, last: CompletionOutput | None) -> Json:
        reason, sequence = None, None
        if last and last.finish_reason == "length":
            reached = self.generation.generated >= self._max_tokens
            reason = "max_tokens" if reached else "model_context_window_exceeded"
        elif last and isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        elif last:
            reason = "tool_use" if self.parser.num_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Unlike OpenAI's, Anthropic's input count leaves out cached tokens."""
        return {
            "input_tokens": self.generation.prompt_tokens - self.generation.cached_tokens,
            "cache_read_input_tokens": self.generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generation.generated,
        }
