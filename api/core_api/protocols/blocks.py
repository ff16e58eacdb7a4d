"""Output as a list of blocks: Anthropic's content blocks, and the output items of Responses."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from core import CompletionOutput
from core.parsers import CallArguments, CallStart, Event, Reasoning
from core_api.conversation import TurnParser
from core_api.errors import Json
from core_api.generation import OutputStream
from core_api.http_response import ResponseBuilder
from core_api.tools import Tool


@dataclass
class Block:
    """One run of reasoning, one run of text, or one tool call."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    tool: Tool | None = None
    call_id: str = ""
    chunks: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, this is its arguments, or a custom tool's input."""
        return "".join(self.chunks)

    @property
    def arguments(self) -> Json:
        """A call's arguments as an object, which is empty if they are incomplete."""
        try:
            return msgspec.json.decode(self.text, type=dict)
        except (msgspec.MsgspecError, RecursionError):
            return {}


def _new_block(blocks: list[Block], parser: TurnParser, event: Event) -> Block | None:
    """Return the block that this event starts, or None if it continues the last one."""
    if isinstance(event, CallStart):
        return Block(len(blocks), "call", parser.tool(event.name), parser.call_id())
    if isinstance(event, CallArguments):
        return None
    block = Block(len(blocks), "reasoning" if isinstance(event, Reasoning) else "text")
    return None if blocks and blocks[-1].kind == block.kind else block


def to_blocks(parser: TurnParser, events: Iterable[Event]) -> list[Block]:
    blocks: list[Block] = []
    for event in events:
        if block := _new_block(blocks, parser, event):
            blocks.append(block)
        if not isinstance(event, CallStart):
            blocks[-1].chunks.append(event.text)
    return blocks


class BlocksBuilder(ResponseBuilder):
    """The base builder for the protocols that have one choice, and stream it block by block."""

    def __init__(self, generation: OutputStream, stream: bool, parser: TurnParser) -> None:
        super().__init__(generation, stream)
        self.parser = parser
        self.blocks: list[Block] = []

    @abstractmethod
    def response_body(self, last: CompletionOutput | None) -> Json:
        """Return the response so far. `last` is the final output, once there is one."""

    @abstractmethod
    def start_events(self) -> bytes: ...

    @abstractmethod
    def block_start_events(self, block: Block) -> bytes: ...

    @abstractmethod
    def block_delta_events(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def block_end_events(self, block: Block, last: CompletionOutput | None) -> bytes: ...

    @abstractmethod
    def end_events(self, last: CompletionOutput) -> bytes: ...

    async def build(self) -> bytes:
        (delta,) = await self.generation.collect()
        self.blocks = to_blocks(self.parser, self.parser.parse(delta.output))
        return msgspec.json.encode(self.response_body(delta.output) | self.generation.transfer())

    async def events(self) -> AsyncGenerator[bytes, None]:
        async for delta in self.generation.deltas():
            if encoded := b"".join(self._events_for(delta.output, delta.first)):
                yield encoded

    def _events_for(self, output: CompletionOutput, first: bool) -> Iterator[bytes]:
        blocks = self.blocks
        if first:
            yield self.start_events()
        for event in self.parser.parse(output):
            if block := _new_block(blocks, self.parser, event):
                if blocks:
                    yield self.block_end_events(blocks[-1], None)
                blocks.append(block)
                yield self.block_start_events(block)
            if not isinstance(event, CallStart):
                blocks[-1].chunks.append(event.text)
                yield self.block_delta_events(blocks[-1], event.text)
        if output.finish_reason:
            if blocks:
                yield self.block_end_events(blocks[-1], output)
            yield self.end_events(output)
