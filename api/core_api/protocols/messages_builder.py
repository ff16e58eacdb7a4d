"""Responses for Anthropic's /v1/messages."""

import base64
import uuid
from contextlib import suppress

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
_SIGNED = "core-thinking:"


def sign(thinking: str) -> str:
    """Reasoning that is not displayed travels in its block's signature. It is not secret."""
    return _SIGNED + base64.b64encode(thinking.encode()).decode() if thinking else ""


def read_signature(signature: str) -> str:
    """Return the reasoning that `sign` put into a signature. Any other signature has none."""
    with suppress(ValueError):
        if signature.startswith(_SIGNED):
            return base64.b64decode(signature.removeprefix(_SIGNED)).decode()
    return ""


class MessagesBuilder(BlocksBuilder):
    """Formats a generation as an Anthropic message, or as its stream of events."""

    def __init__(
        self,
        generation: OutputStream,
        stream: bool,
        parser: TurnParser,
        model: str,
        max_tokens: int,
        shows_thinking: bool,
    ) -> None:
        super().__init__(generation, stream, parser)
        self._max_tokens, self._shows_thinking = max_tokens, shows_thinking
        self._envelope = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "model": model}

    def response_body(self, last: CompletionOutput | None) -> Json:
        message = {"role": "assistant", "content": [*map(self._content_block, self.blocks)]}
        return self._envelope | message | self._stop_fields(last) | {"usage": self._usage()}

    def start_events(self) -> bytes:
        return named_sse_event("message_start", message=self.response_body(None))

    def block_start_events(self, block: Block) -> bytes:
        return named_sse_event(
            "content_block_start", index=block.index, content_block=self._content_block(block)
        )

    def block_delta_events(self, block: Block, text: str) -> bytes:
        if self._is_hidden(block):
            return b""
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return named_sse_event("content_block_delta", index=block.index, delta=delta)

    def block_end_events(self, block: Block, last: CompletionOutput | None) -> bytes:
        stop = named_sse_event("content_block_stop", index=block.index)
        if not self._is_hidden(block):
            return stop
        delta = {"type": "signature_delta", "signature": sign(block.text)}
        return named_sse_event("content_block_delta", index=block.index, delta=delta) + stop

    def end_events(self, last: CompletionOutput) -> bytes:
        delta = named_sse_event("message_delta", delta=self._stop_fields(last), usage=self._usage())
        return delta + named_sse_event("message_stop")

    def error_event(self, error: ApiError) -> bytes:
        return named_sse_event("error", error=error.anthropic()["error"])

    def _is_hidden(self, block: Block) -> bool:
        return block.kind == "reasoning" and not self._shows_thinking

    def _content_block(self, block: Block) -> Json:
        if block.tool:
            call = {"id": block.call_id, "name": block.tool.name, "input": block.arguments}
            return {"type": "tool_use", **call}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if self._is_hidden(block):
            return {"type": "thinking", "thinking": "", "signature": sign(block.text)}
        return {"type": "thinking", "thinking": block.text, "signature": ""}

    def _stop_fields(self, last: CompletionOutput | None) -> Json:
        reason, sequence = None, None
        if last and last.finish_reason == "length":
            reached = self.generation.generated >= self._max_tokens
            reason = "max_tokens" if reached else "model_context_window_exceeded"
        elif last and last.finish_reason == "abort":
            reason = "pause_turn"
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
            "output_tokens_details": {"thinking_tokens": self.parser.reasoning_tokens},
        }
