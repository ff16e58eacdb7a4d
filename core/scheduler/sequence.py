"""A request's tokens and pages, as the cache manager sees them."""

from dataclasses import dataclass, field

from core.messages import ImageSpan
from core.scheduler.allocators import RequestPageTable
from core.scheduler.state_checkpoints import StateCheckpoints

_NO_CHECKPOINTS = StateCheckpoints()


@dataclass(eq=False)
class SharedPrompt:
    """A prompt, which is stored and hashed once however many choices it has."""

    tokens: list[int]
    salt: bytes
    """Sequences share pages only if their salts are equal."""
    hashes: list[bytes] = field(default_factory=list)
    """Those hashes of its sequences that depend on the prompt alone."""
    images: tuple[ImageSpan, ...] = ()


@dataclass(eq=False, slots=True)
class CachedSequence:
    """A request's committed tokens, and the pages that it holds for them."""

    prompt: SharedPrompt
    output: list[int]
    length: int
    """The number of tokens in both."""
    hashes: list[bytes] = field(default_factory=list)
    """For each full page, a hash of the salt and every token up to the page's end."""
    page_tables: list[RequestPageTable] = field(default_factory=list)
    """Its page table in each cache group."""
    capacity: int = 0
    """How many tokens every group has room for."""
    published_pages: int = 0
    """How many pages' worth of its tokens have been offered to the prefix cache."""
    checkpoints: StateCheckpoints = _NO_CHECKPOINTS

    def tokens(self, start: int, stop: int) -> list[int]:
        prompt = self.prompt.tokens
        first, last = max(0, start - len(prompt)), max(0, stop - len(prompt))
        return prompt[start:stop] + self.output[first:last]
