"""Tokens to text, a token at a time, so that a stream's pieces join to the whole answer."""

from collections.abc import Sequence

from core.frontend.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_CONTEXT = 4
_PATIENCE = 16  # tokens to wait for a character, before taking the bytes for invalid


class Detokenizer:
    """Decodes a short window, since a token's text depends on its neighbours: it may gain a leading
    space, or be part of a character. The window slides on at each whole character."""

    _window: list[int]
    _context: int  # how many of the window's tokens are there only as neighbours
    _given: int  # how many of the window's characters are out already
    _waited: int

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._decode, self._fixed_text = tokenizer.decode, tokenizer.fixed_text
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._slide([token for token in prompt[-_CONTEXT:] if token not in self._skipped])

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        if len(self._window) == self._context and (fixed := self._fixed_text(token)):
            return fixed
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_REPLACEMENT)
        self._waited = 0 if len(whole) > self._given else self._waited + 1
        if len(whole) == len(text) or self._waited > _PATIENCE:
            return self._flush(text)
        new, self._given = whole[self._given :], max(self._given, len(whole))
        return new

    def flush(self) -> str:
        """Whatever was held back for want of a character's last bytes."""
        return self._flush(self._decode(self._window))

    def _flush(self, text: str) -> str:
        new = text[self._given :]
        self._slide(self._window[self._context :])
        return new

    def _slide(self, context: list[int]) -> None:
        # Context that is cut within a character could spoil the bytes that follow it.
        while _REPLACEMENT in (text := self._decode(context)):
            context = context[1:]
        self._window, self._context = context, len(context)
        self._given, self._waited = len(text), 0
