"""A turn as a list of blocks, each of reasoning, of text or one call. Anthropic calls them content
blocks, and OpenAI's responses call them items."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from core import CompletionOutput
from core.parsers import CallArguments, CallStart, Event, Reasoning
from core_api.conversation import Turn
from core_api.errors import Json
from core_api.replies import Answer
from core_api.run import Run


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


def _begins(blocks: list[Block], turn: Turn, event: Event) -> Block | None:
    if isinstance(event, CallStart):
        return Block(len(blocks), "call", event.name, turn.call_id())
    if isinstance(event, CallArguments):
        return None
    block = Block(len(blocks), "reasoning" if isinstance(event, Reasoning) else "text")
    return None if blocks and blocks[-1].kind == block.kind else block


def gather(turn: Turn, events: Iterable[Event]) -> list[Block]:
    blocks: list[Block] = []
    for event in events:
        if block := _begins(blocks, turn, event):
            blocks.append(block)
        if not isinstance(event, CallStart):
            blocks[-1].pieces.append(event.text)
    return blocks


class Blocks(Answer):
    """For the protocols that have one choice, and stream it a block at a time."""

    def __init__(self, run: Run, stream: bool, turn: Turn) -> None:
        super().__init__(run, stream)
        self.turn = turn
        self.blocks: list[Block] = []

    @abstractmethod
    def body(self, last: CompletionOutput | None) -> Json:
        """The answer so far. `last` is how it ended, if it has."""

    @abstractmethod
    def begin(self) -> bytes: ...

    @abstractmethod
    def open(self, block: Block) -> bytes: ...

    @abstractmethod
    def extend(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def close(self, block: Block, last: CompletionOutput | None) -> bytes: ...

    @abstractmethod
    def end(self, last: CompletionOutput) -> bytes: ...

    async def whole(self) -> bytes:
        (piece,) = await self.run.joined()
        self.blocks = gather(self.turn, self.turn.read(piece.output))
        return msgspec.json.encode(self.body(piece.output))

    async def events(self) -> AsyncGenerator[bytes, None]:
        async for piece in self.run.pieces():
            if news := b"".join(self._news(piece.output, piece.first)):
                yield news

    def _news(self, output: CompletionOutput, first: bool) -> Iterator[bytes]:
        blocks = self.blocks
        if first:
            yield self.begin()
        for event in self.turn.read(output):
            if block := _begins(blocks, self.turn, event):
                if blocks:
                    yield self.close(blocks[-1], None)
                blocks.append(block)
                yield self.open(block)
            if not isinstance(event, CallStart):
                blocks[-1].pieces.append(event.text)
                yield self.extend(blocks[-1], event.text)
        if output.finish_reason:
            if blocks:
                yield self.close(blocks[-1], output)
            yield self.end(output)
