"""Keeps a client's text from becoming control tokens, such as the one that ends a turn.

Before a template runs, `Escaper` puts a mark inside each control token in the client's text. The
marks are then taken out of the prompt, and their places noted. `LiteralEncoder` tokenises a control
token that covers one of those places as ordinary text.
"""

import itertools
import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from core.errors import InvalidRequestError
from core.parsers import ReasoningSyntax

# Digits survive every filter that templates use, such as tojson, trim and upper.
_MARK = str(10**29 + secrets.randbelow(10**29))
_ALIAS = "".join(chr(0xF0000 + secrets.randbelow(0xFFF0)) for _ in range(6))  # private use
_BARRED_TAG = re.compile(r"<[|\uff5c].*[|\uff5c]>")
_AT_THE_END = r"\s*\Z"
_PUNCTUATION = re.compile(r"[^\w\s\u2581]")
_MAX_MARKS = 1 << 20  # each takes about 200 bytes while its prompt is built
_KEYWORDS = {
    *("function", "name", "description", "parameters", "type", "properties", "items", "required"),
    *("enum", "default", "title", "text", "string", "number", "array", "object", "null"),
}
"""The words of a tool or a document that templates look for, and that a mark would hide."""


class ChatPrompt(str):
    """The text of a chat's prompt, with what a plain string cannot say about it."""

    literal: frozenset[int] | None = None
    """Offsets of the client's text that no control token may cover. None if it is trusted."""
    reasoning: ReasoningSyntax | None = None
    """The syntax of the reasoning that may come before the answer."""
    images: Sequence[Any] = ()
    """The `ProcessedImage`s whose tokens it has, in order."""


def find_control_tokens(added: Iterable[Any], template: str) -> frozenset[str]:
    """Pick the control tokens from a tokenizer's `AddedToken`s.

    Many are not flagged as special, while other added tokens are just words, spaces or HTML.
    """

    def is_markup(text: str) -> bool:
        used = len(text) > 2 and text in template and _PUNCTUATION.search(text)
        return bool(used or _BARRED_TAG.fullmatch(text))

    return frozenset(t.content for t in added if t.special or is_markup(t.content))


class Escaper:
    """Marks the control tokens in a client's text."""

    def __init__(self, tokens: Collection[str]) -> None:
        # The start of a token at the end of a text counts too, since the template could finish it.
        branches = (
            f"{re.escape(first)}(?={_any_of(rests, _AT_THE_END, skip=int(first.isalnum()))})"
            for first, rests in _by_first_character(tokens).items()
        )
        self._first_character = re.compile("|".join(branches) or "(?!)")
        tags = (token[1:-1] for token in tokens if token[0] + token[-1] == "<>")
        names = {name for tag in tags for name in (tag, tag.removeprefix("/"))} - _KEYWORDS - {""}
        self._tag_name = re.compile(rf"\A\s*{_any_of(names) or '(?!)'}(?=>|{_AT_THE_END})")

    def escape(self, value: Any) -> Any:
        """Return a copy of a string, or of JSON-like data, with every control token marked."""
        numbers = itertools.count(1)

        def mark(found: re.Match[str]) -> str:
            if next(numbers) > _MAX_MARKS:
                problem = f"The messages spell out over {_MAX_MARKS} control tokens. Send fewer."
                raise InvalidRequestError(problem, "messages")
            return found[0] + _MARK

        def copy(value: Any) -> Any:
            if isinstance(value, str):
                return self._first_character.sub(mark, value)
            if isinstance(value, Mapping):
                return {copy(key): copy(item) for key, item in value.items()}
            return [*map(copy, value)] if isinstance(value, list | tuple) else value

        return copy(value)

    def escape_keys(self, data: Any) -> Any:
        """Mark the keys that would be control tokens if a template wrote them as `<KEY>`.

        Strings in lists are marked too, so that a schema's `required` still names its keys.
        """
        if isinstance(data, str):
            return self._tag_name.sub(lambda found: found[0] + _MARK, data)
        if isinstance(data, Mapping):
            return {
                self.escape_keys(key): item if isinstance(item, str) else self.escape_keys(item)
                for key, item in data.items()
            }
        return [*map(self.escape_keys, data)] if isinstance(data, list | tuple) else data

    def restore(self, escaped: str, markers: Iterable[str], count: int = -1) -> str:
        """Let these markers be control tokens again."""
        for marker in markers:
            within_text = self.escape(f"{marker}\0")[:-1]
            escaped = escaped.replace(within_text, marker, count)
        return escaped


def without_marks(text: str) -> ChatPrompt:
    pieces = text.split(_MARK)
    prompt = ChatPrompt("".join(pieces))
    prompt.literal = frozenset(end - 1 for end in itertools.accumulate(map(len, pieces[:-1])))
    return prompt


class LiteralEncoder:
    """Tokenises a prompt in which some control tokens are to be read as text.

    It has a second tokenizer, which shares the first one's vocabulary but knows each control token
    only under a secret alias. The prompt's real control tokens are rewritten to their aliases.
    """

    def __init__(self, backend: Any, tokens: Collection[str]) -> None:
        from tokenizers import AddedToken, Tokenizer

        self._backend, self._pattern = backend, re.compile(_any_of(tokens) or "(?!)")
        self._aliased = aliased = Tokenizer(backend.model)
        for part in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(backend, part) is not None:
                setattr(aliased, part, getattr(backend, part))
        added = backend.get_added_tokens_decoder()
        names = {i: _ALIAS * (t.content in tokens) + t.content for i, t in added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        aliased.add_tokens(
            [AddedToken(names[i], **{f: getattr(t, f) for f in flags}) for i, t in added.items()]
        )
        self._real_ids = {aliased.token_to_id(name): i for i, name in names.items()}
        unknown = getattr(backend.model, "unk_token", None)
        self._forbidden = {aliased.token_to_id(token) for token in tokens if token != unknown}

    def encode(self, text: str, literal: frozenset[int], add_special_tokens: bool) -> list[int]:
        starts, position = [0], 0
        while found := self._pattern.search(text, position):
            real = literal.isdisjoint(range(*found.span()))
            starts += [found.start()] * real
            position = found.end() if real else found.start() + 1
        aliased = _ALIAS.join(text[a:b] for a, b in itertools.pairwise([*starts, len(text)]))
        (encoding,) = self._aliased.encode_batch_fast(
            [aliased], add_special_tokens=add_special_tokens
        )
        ids = []
        for token, appended in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if appended:
                ids.append(token)
            elif token in self._forbidden:  # some vocabularies also hold it as an ordinary piece
                characters = self._backend.id_to_token(token)
                ids += [
                    piece.id for char in characters for piece in self._backend.model.tokenize(char)
                ]
            else:
                ids.append(self._real_ids.get(token, token))
        return ids


def _by_first_character(texts: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for text in filter(None, sorted(texts)):
        groups.setdefault(text[0], []).append(text[1:])
    return groups


def _any_of(texts: Collection[str], cut_short: str = "", skip: int = 0) -> str:
    """Return a pattern for the longest of the texts, as a trie: there may be thousands.

    It also matches the start of a text, if `cut_short` follows its first `skip` or more characters.
    """
    branches = [
        re.escape(first) + _any_of(rests, cut_short, skip - 1)
        for first, rests in _by_first_character(texts).items()
    ]
    if not branches:
        return ""
    branches += [""] if "" in texts else [cut_short] if cut_short and skip <= 0 else []
    return f"(?:{'|'.join(branches)})"
