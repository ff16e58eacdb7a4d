"""The tokenizer, with the per-token lookups that streaming and logprobs need."""

import copy
import re
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from core.errors import InvalidRequestError, StartupError, summarize
from core.frontend import tiktoken_file
from core.frontend.control_tokens import ChatPrompt, LiteralEncoder, find_control_tokens

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", tiktoken_file.FILE)
_TAIL_TOKENS = 64
_MAX_TURN_TOKENS = 1 << 16


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _FILES)


@cache
def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others from U+0100 up."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


class Tokenizer:
    """Wraps a transformers tokenizer. It calls the Rust backend, which threads can share."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        try:
            if (folder / tiktoken_file.FILE).exists() and not (folder / "tokenizer.json").exists():
                self.pretrained: Any = tiktoken_file.load_tiktoken(folder, _byte_alphabet())
            else:
                self.pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self.pretrained.backend_tokenizer
        except Exception as error:
            raise StartupError(
                f"Cannot load the tokenizer in {folder}: {summarize(error)}. "
                "Name another with --tokenizer."
            ) from None
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.token_text, self.fixed_text = cache(self._token_text), cache(self._fixed_text)
        self._added = {token_id: token.content for token_id, token in added.items()}
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self.added_tokens = {text: token_id for token_id, text in self._added.items()}
        self._markers: list[str] = []
        self.control_tokens: frozenset[str] = frozenset()

    @cached_property
    def size(self) -> int:
        return max(self._backend.get_vocab().values()) + 1

    @cached_property
    def for_callers(self) -> Any:
        """A copy of `pretrained`. Calling one with padding or truncation leaves those switched on
        in its backend, which would change every later prompt."""
        return copy.deepcopy(self.pretrained)

    def as_json(self) -> str:
        return self._backend.to_str()

    def show(self, markers: Iterable[str]) -> None:
        """Stop treating the tokens in these markers as special, so that parsers get to see them."""
        self._markers += markers
        joined = "\0".join(self._markers)
        self.special_ids = frozenset(i for i in self.special_ids if self._added[i] not in joined)

    def find_control_tokens(self, template: str) -> None:
        """Set `control_tokens`, given the text in which the model's markup appears."""
        added = self._backend.get_added_tokens_decoder().values()
        self.control_tokens = find_control_tokens(added, template)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            message = f"The prompt has half a surrogate pair at character {error.start}."
            raise InvalidRequestError(message, "prompt") from None
        literal = text.literal if isinstance(text, ChatPrompt) else None
        if literal or (literal is not None and self._has_lookalikes):
            return self._literal_encoder.encode(text, literal, add_special_tokens)
        # The batch form releases the GIL, and the fast one skips the offsets.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def decode_long(self, token_ids: list[int]) -> str:
        """Like `decode`, but releases the GIL, at the price of a higher fixed cost."""
        return self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]

    def tail(self, token_ids: list[int]) -> str:
        """Return the end of a prompt, from which `ReasoningSyntax.phase` reads its last tag.

        Text may follow the last control token, as a prefill does. However long it is, it hides no
        marker, and tags in it that are not markers do not count.
        """
        recent = token_ids[-_MAX_TURN_TOKENS:]
        backwards = (i for i in reversed(range(len(recent))) if recent[i] in self._control_ids)
        if (last := next(backwards, None)) is None:
            return self.decode(recent[-_TAIL_TOKENS:])
        start = max(last + 1 - _TAIL_TOKENS, 0)
        text, cut = self.decode(recent[start:]), len(self.decode(recent[start : last + 1]))
        cut = max([cut, *(text.rfind(m) + len(m) for m in self._markers if m in text)])
        return text[:cut] + re.sub(r"[<\[]", "", text[cut : cut + _TAIL_TOKENS])

    def token_bytes(self, token_id: int) -> bytes:
        """Return the token's raw bytes, which need not be complete UTF-8 characters."""
        if token_id in self._added:
            return self._added[token_id].encode()
        piece = self._backend.id_to_token(token_id) or ""
        if self._byte_level and all(char in _byte_alphabet() for char in piece):
            return bytes(_byte_alphabet()[char] for char in piece)
        if match := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        return piece.replace("\u2581", " ").encode()

    def _token_text(self, token_id: int) -> str:
        """Return the token's text, or OpenAI's `bytes:` form if it is only part of a character."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _fixed_text(self, token_id: int) -> str | None:
        """Return the token's text if it is the same after any complete character, or else None."""
        if type(self._backend.decoder).__name__ != "ByteLevel":
            return None
        return None if "\ufffd" in (text := self.decode([token_id])) else text

    @cached_property
    def _control_ids(self) -> frozenset[int]:
        return frozenset(self.added_tokens[text] for text in self.control_tokens)

    @cached_property
    def _literal_encoder(self) -> LiteralEncoder:
        return LiteralEncoder(self._backend, self.control_tokens)

    @cached_property
    def _has_lookalikes(self) -> bool:
        """Whether normalisation could turn other text, such as a wide "<", into a control token."""
        added, normalizer = self._backend.get_added_tokens_decoder(), self._backend.normalizer
        if normalizer is None or not any(added[i].normalized for i in self._control_ids):
            return False
        sample = "\uff1cA\u200b\x01>"
        return sample not in normalizer.normalize_str(sample)

    @cached_property
    def _byte_level(self) -> bool:
        return "ByteLevel" in repr(self._backend.decoder)
