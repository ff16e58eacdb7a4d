"""The requests that the front end sends to an engine, and the outputs that come back."""

import struct
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "error", "abort"]

ProcessorArguments = bytes | Sequence[int | float | Sequence[Sequence[int]]]
"""A request's arguments to one logits processor."""


def pack_arguments(arguments: ProcessorArguments) -> bytes:
    """Lay arguments out as 32-bit words: an int as int32, a float as fp32, and bytes as they are.

    A list of n lists becomes n, then n + 1 offsets from the first word, and then their items.
    """
    if isinstance(arguments, bytes):
        return arguments + bytes(-len(arguments) % 4)
    words: list[int | float] = []
    for each in arguments:
        if isinstance(each, Sequence):
            offsets = accumulate(map(len, each), initial=len(words) + len(each) + 2)
            words += [len(each), *offsets, *chain(*each)]
        else:
            words.append(each)
    return struct.pack("".join("f" if isinstance(word, float) else "i" for word in words), *words)


class Sampling(Struct, frozen=True):
    """The sampling parameters of one choice, validated and with every default filled in."""

    max_tokens: int
    seed: int = 0
    """Each token's random number is a hash of this and the token's position."""
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    processors: dict[str, bytes] = {}
    """The packed arguments of each logits processor that it uses, by the processor's name."""

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


class ResumeState(Struct, frozen=True):
    """What a request had received before it was resubmitted, as after a crash."""

    output: list[int] = []
    num_prompt_logprobs: int = 0
    cached_tokens: int = -1


class GrammarVocabulary(Struct, frozen=True):
    """The tokenizer's vocabulary, for llguidance."""

    tokenizer: str
    """The text of tokenizer.json."""
    tokenizer_size: int
    size: int
    """The model's vocabulary size, which may differ from the tokenizer's."""
    eos_ids: list[int]


class KVLease(Struct, frozen=True):
    """A prefill server's promise to hold a prompt's pages until a decode server has read them."""

    host: str
    port: int
    """The address of the prefiller's side channel."""
    id: str
    """A secret that names the lease. It is empty if there were no pages to hold."""
    engine_id: str = ""
    tokens: int = 0
    pages: list[list[int]] = []
    tp_size: int = 1


class KVTransfer(Struct, frozen=True):
    """A request's part in disaggregated prefill."""

    hold: bool = False
    """Whether to lease its prompt's pages to a decoder when it finishes."""
    source: KVLease | None = None
    """The lease from which to read its prompt's pages."""


class ImageSpan(Struct, frozen=True):
    """An image, or one tile of it, with the run of prompt tokens that its embeddings replace."""

    start: int
    digest: bytes
    """Equal for the images that have equal embeddings."""
    grid: tuple[int, int]
    """The rows and columns of its tokens."""
    shape: tuple[int, ...]
    pixels: bytes
    """An array of bytes of that shape, resized but not normalised."""
    two_way: bool = False
    """Whether its tokens all see each other, and so must run in one step."""

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def end(self) -> int:
        return self.start + self.tokens


class Adapter(Struct, frozen=True, array_like=True):
    """A LoRA adapter that the ranks have loaded."""

    name: str
    digest: str
    """A hash of its content, by which the ranks know it."""


class EngineRequest(Struct, frozen=True):
    """A request as the engine takes it: one choice of one prompt, tokenised and validated."""

    id: int
    """Ids rise in the order of arrival."""
    prompt: list[int]
    sampling: Sampling
    priority: int = 0
    """Lower is more urgent."""
    salt: bytes = b""
    resume: ResumeState = ResumeState()
    grammar: str = ""
    """A grammar in llguidance's form, which is known to compile."""
    vocabulary: GrammarVocabulary | None = None
    """It is large, so an engine is sent it only with its first grammar."""
    parent_id: int | None = None
    """The id of the prompt's first choice, if it has several."""
    kv_transfer: KVTransfer | None = None
    adapter: Adapter | None = None
    images: tuple[ImageSpan, ...] = ()


class TokenLogprobs(Struct, frozen=True, array_like=True):
    """The logprob and rank of the token at one position, with the likeliest alternatives."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class EngineOutput(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step added to a request."""

    id: int
    tokens: list[int]
    cached_tokens: int = 0
    queue_time: float = 0
    """Seconds that it waited before it first ran."""
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    drafted: int = 0
    accepted: int = 0
    grammar_error: str | None = None
    """With the reason "error": what is wrong with its grammar, if that is the cause."""
    kv_lease: KVLease | None = None
    """With the last output of a request that asked for its pages to be held."""
    pooled: bytes = b""
    """From a pooling model: the prompt's vector, in fp32."""


class SchedulerStats(Struct, frozen=True, array_like=True):
    """The counts that a scheduler reports for the metrics."""

    running: int = 0
    held_pages: int = 0
    """The pages of the first cache group that requests hold."""
    preemptions: int = 0
    held_by_group: dict[str, int] = {}
    connectors: dict[str, int] = {}
    """What the KV connectors report, by name."""
    adapters: tuple[list[str], list[str]] = ([], [])
    """The names of the LoRA adapters with running requests, and of those with waiting ones."""
