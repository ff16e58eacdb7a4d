"""Incremental detokenisation: the streamed deltas join to the text of the whole output."""

from collections.abc import Sequence

from core.frontend.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_PROMPT_CONTEXT_TOKENS = 4
_MAX_PENDING_TOKENS = 16  # a character that is still incomplete after this many is invalid


class Detokenizer:
    """Turns one choice's tokens into text, a token at a time.

    A token's text depends on its neighbours: it may gain a leading space, or be only part of a
    character. So a short window of tokens is decoded, which slides on after each complete
    character.
    """

    _window: list[int]
    _num_context_tokens: int  # at the window's start; their text was emitted earlier
    _num_emitted_chars: int  # of the window's text
    _num_pending_tokens: int  # since the last new character

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._decode, self._fixed_text = tokenizer.decode, tokenizer.fixed_text
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._slide(
            [token for token in prompt[-_PROMPT_CONTEXT_TOKENS:] if token not in self._skipped]
        )

    def push(self, token: int) -> str:
        """Add a token, and return the text that it completes."""
        if token in self._skipped:
            return ""
        if len(self._window) == self._num_context_tokens and (fixed := self._fixed_text(token)):
            return fixed
        self._window.append(token)
        text = self._decode(self._window)
        complete = text.rstrip(_REPLACEMENT)
        self._num_pending_tokens = (
            0 if len(complete) > self._num_emitted_chars else self._num_pending_tokens + 1
        )
        if len(complete) == len(text) or self._num_pending_tokens > _MAX_PENDING_TOKENS:
            return self._flush(text)
        new = complete[self._num_emitted_chars :]
        self._num_emitted_chars = max(self._num_emitted_chars, len(complete))
        return new

    def flush(self) -> str:
        """Return the text that was held back because its last character is incomplete."""
        return self._flush(self._decode(self._window))

    def _flush(self, text: str) -> str:
        new = text[self._num_emitted_chars :]
        self._slide(self._window[self._num_context_tokens :])
        return new

    def _slide(self, context: list[int]) -> None:
        # If the context begins inside a character, the bytes after it could decode wrongly.
        while _REPLACEMENT in (text := self._decode(context)):
            context = context[1:]
        self._window, self._num_context_tokens = context, len(context)
        self._num_emitted_chars, self._num_pending_tokens = len(text), 0
