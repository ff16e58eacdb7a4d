"""The message that takes new requests to an engine."""

from collections.abc import Iterable, Iterator
from typing import Self, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from core.messages import (
    Adapter,
    EngineRequest,
    GrammarVocabulary,
    ImageSpan,
    KVTransfer,
    ResumeState,
    Sampling,
)

T = TypeVar("T")
_MAX_PIXEL_BYTES = 256 << 20


class _Choice(Struct, array_like=True):
    """An `EngineRequest`, with indices into the message's tables in place of its large fields."""

    id: int
    prompt: int
    sampling: int
    grammar: int
    seed: int
    max_tokens: int
    prompt_logprobs: int | None
    priority: int
    salt: bytes
    resume: ResumeState
    vocabulary: GrammarVocabulary | None
    parent_id: int | None
    kv_transfer: KVTransfer | None
    adapter: Adapter | None
    images: int


class Add(Struct, tag=True):
    """New requests. When one DP rank gets any, the others each get an empty `Add`, to wake them.

    A prompt, a grammar or a set of sampling parameters is sent once for a run of requests that
    have it, and the unpacked requests share it again.
    """

    choices: list[_Choice] = []
    prompts: list[list[int]] = []
    samplings: list[Sampling] = []
    grammars: list[str] = []
    images: list[tuple[ImageSpan, ...]] = []

    @classmethod
    def pack(cls, requests: Iterable[EngineRequest]) -> Self:
        message = cls()
        for request in requests:
            sampling = request.sampling
            common = replace(sampling, seed=0, max_tokens=0, prompt_logprobs=None)
            choice = _Choice(
                request.id,
                _enter(message.prompts, request.prompt),
                _enter(message.samplings, common),
                _enter(message.grammars, request.grammar),
                sampling.seed,
                sampling.max_tokens,
                sampling.prompt_logprobs,
                request.priority,
                request.salt,
                request.resume,
                request.vocabulary,
                request.parent_id,
                request.kv_transfer,
                request.adapter,
                _enter(message.images, request.images),
            )
            message.choices.append(choice)
        return message

    def unpack(self) -> list[EngineRequest]:
        return [
            EngineRequest(
                each.id,
                self.prompts[each.prompt],
                replace(
                    self.samplings[each.sampling],
                    seed=each.seed,
                    max_tokens=each.max_tokens,
                    prompt_logprobs=each.prompt_logprobs,
                ),
                each.priority,
                each.salt,
                each.resume,
                self.grammars[each.grammar],
                each.vocabulary,
                each.parent_id,
                kv_transfer=each.kv_transfer,
                adapter=each.adapter,
                images=self.images[each.images],
            )
            for each in self.choices
        ]


def in_messages(requests: Iterable[EngineRequest]) -> Iterator[Add]:
    """Pack requests into one message, or into several if their images are large."""
    batch: list[EngineRequest] = []
    size = 0
    for request in requests:
        if request.images and not (batch and request.images is batch[-1].images):
            if size > _MAX_PIXEL_BYTES:
                yield Add.pack(batch)
                batch, size = [], 0
            size += sum(len(each.pixels) for each in request.images)
        batch.append(request)
    yield Add.pack(batch)


def _enter(table: list[T], value: T) -> int:
    """Return the value's index, after appending it unless it equals the last entry."""
    if value not in table[-1:]:
        table.append(value)
    return len(table) - 1
