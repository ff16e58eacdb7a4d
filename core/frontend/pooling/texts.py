"""Turns a text, or a query and a document, into the tokens that a pooling model was trained on."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from core.errors import ContextLengthError, InvalidRequestError, StartupError, summarize
from core.frontend.chat.renderers import jinja_renderer
from core.frontend.control_tokens import ChatPrompt, Escaper, without_marks
from core.frontend.pooling.params import PoolingParams
from core.frontend.tokenizer import Tokenizer
from core.loading.pooling import Pooling
from core.settings import EngineSettings

Texts = Sequence[str]
"""One text, or a query and a document."""

_ROLES = {1: ("user",), 2: ("query", "document")}
_BATCH = 64  # inputs tokenised at once, which bounds the memory of their encodings
_CHARACTERS_PER_TOKEN = 8  # an overestimate for nearly any text
_MARGIN = 64  # tokens, within which the cut of a text may change how it is tokenised


class Tokens(NamedTuple):
    """A prompt's token ids, and for a pair, the segment that the tokenizer assigns to each."""

    ids: list[int]
    segments: list[int] | None = None


class TextEncoder:
    """Tokenises and truncates inputs, through the chat template if the model is meant to use it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str,
        pooling: Pooling,
        settings: EngineSettings,
        max_model_len: int,
    ) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.pretrained.backend_tokenizer
        self._pooling, self._format, self._max_model_len = pooling, pooling.text, max_model_len
        self._render = jinja_renderer(
            tokenizer.pretrained, template if settings.chat_template else None
        )
        self._variables = {
            "add_generation_prompt": False,
            **tokenizer.pretrained.special_tokens_map,
            **(self._format.template_variables or {}),
            **settings.default_chat_template_kwargs,
        }
        self._escaper = Escaper(() if settings.allow_control_tokens else tokenizer.control_tokens)
        always = self._format.template_variables is not None
        names_roles = all(re.search(f"['\"]{role}['\"]", template) for role in _ROLES[2])
        self._templated = {1: always, 2: always or names_roles or bool(settings.chat_template)}
        self._check_template = cache(self._probe_template)
        if len(pooling.labels) == 1 and self._templated[2]:
            try:
                self._check_template(2)
            except InvalidRequestError as error:
                raise StartupError(str(error)) from None

    def limit(self, params: PoolingParams) -> int:
        """The most tokens that a prompt may keep."""
        wanted = params.truncate_prompt_tokens or -1
        return self._max_model_len if wanted < 0 else min(wanted, self._max_model_len)

    def encode(self, inputs: Sequence[Texts], params: PoolingParams) -> list[Tokens]:
        """Every input has the same number of texts."""
        prompt, count = self._prompt(params), len(inputs[0]) if inputs else 1
        clip = cache(lambda text: self._clip(text, params))  # a query recurs in every pair
        if self._templated[count]:
            self._check_template(count)
            return [self._through_template([*map(clip, each)], prompt, params) for each in inputs]
        encoded: list[Tokens] = []
        for start in range(0, len(inputs), _BATCH):
            batch = [[clip(prompt + a), *map(clip, b)] for a, *b in inputs[start : start + _BATCH]]
            encodings = self._backend.encode_batch_fast(
                [each[0] if count == 1 else tuple(each) for each in batch],
                add_special_tokens=params.add_special_tokens,
            )
            encoded += (self._truncate(each, count, params) for each in encodings)
        return encoded

    def encode_chat(self, text: ChatPrompt, params: PoolingParams) -> list[int]:
        """A rendered conversation has its special tokens already."""
        self._clip(text, params.model_copy(update={"truncate_prompt_tokens": None}))
        return self._tokenizer.encode(text, False)

    def _prompt(self, params: PoolingParams) -> str:
        prompts, prompt = self._format.prompts, params.instruction
        if (name := params.prompt_name) is not None:
            if prompt is not None:
                raise InvalidRequestError(
                    "Give prompt_name or instruction, not both.", "prompt_name"
                )
            if name not in prompts:
                known = f"Use one of {', '.join(prompts)}" if prompts else "Use instruction"
                message = f"This model has no prompt named {name[:100]!r}. {known}."
                raise InvalidRequestError(message, "prompt_name")
            prompt = prompts[name]
        prompt = self._format.default_prompt if prompt is None else prompt
        if prompt and not self._format.pools_prompt and self._pooling.modes != ["lasttoken"]:
            raise InvalidRequestError(
                "This model leaves a prompt's tokens out of its pooling, which is not supported. "
                'Send the instruction "".',
                "instruction",
            )
        return _well_formed(prompt)

    def _clip(self, text: str, params: PoolingParams) -> str:
        """Tokenising a huge text could take minutes. So growing parts of it are tried, until one
        has more tokens than could be kept."""
        text, enough = _well_formed(text), self.limit(params) + _MARGIN

        def end(size: int) -> str:
            return text[:size] if params.truncation_side == "right" else text[-size:]

        size = _CHARACTERS_PER_TOKEN * enough
        while 2 * size < len(text):
            if (count := len(self._tokenizer.encode(end(size), False))) > enough:
                if not params.truncate_prompt_tokens:
                    raise too_long(f"{len(text)} characters", count, self._max_model_len)
                text = end(2 * size)  # so that it stays longer than a text that is not clipped
            size *= 2
        return text.lower() if self._format.lower_case else text

    def _excess(self, count: int, params: PoolingParams) -> int:
        excess = count - self.limit(params)
        if excess > 0 and not params.truncate_prompt_tokens:
            raise too_long(f"{count} tokens", count, self._max_model_len)
        return max(0, excess)

    def _truncate(self, encoding: Any, count: int, params: PoolingParams) -> Tokens:
        ids, segments = encoding.ids, encoding.type_ids if count > 1 else None
        if not (excess := self._excess(len(ids), params)):
            return Tokens(ids, segments)
        owners, dropped = encoding.sequence_ids, set[int]()
        places = [[i for i, owner in enumerate(owners) if owner == text] for text in range(count)]
        for own, keep in zip(places, _longest_first([*map(len, places)], excess), strict=True):
            dropped.update(
                own[keep:] if params.truncation_side == "right" else own[: len(own) - keep]
            )
        kept = [index for index in range(len(ids)) if index not in dropped]
        return Tokens([ids[i] for i in kept], segments and [segments[i] for i in kept])

    def _through_template(self, texts: list[str], prompt: str, params: PoolingParams) -> Tokens:
        """Truncation shortens the texts and renders again, since a score is read at the template's
        end."""
        while True:
            ids = self._tokenizer.encode(self._apply_template(texts, prompt), False)
            if not (excess := self._excess(len(ids), params)):
                return Tokens(ids)
            encodings = self._backend.encode_batch(texts, add_special_tokens=False)
            keeps = _longest_first([*map(len, encodings)], excess)
            texts = [
                _cut(text, encoding.offsets, keep, params.truncation_side)
                for text, encoding, keep in zip(texts, encodings, keeps, strict=True)
            ]

    def _apply_template(self, texts: Texts, prompt: str) -> ChatPrompt:
        prompt, *texts = self._escaper.escape([prompt, *texts])
        turns = [("system", prompt)] * bool(prompt) + [*zip(_ROLES[len(texts)], texts, strict=True)]
        as_parts = self._format.content_parts
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
            for role, text in turns
        ]
        variables = self._variables | ({"instruction": prompt} if prompt else {})
        try:
            return without_marks(self._render(messages, None, **variables))
        except Exception as error:  # a template may raise anything about what it is given
            cause = without_marks(summarize(error))
            raise InvalidRequestError(f"The chat template refused the input: {cause}") from None

    def _probe_template(self, count: int) -> None:
        samples = [f"sample0{role}" for role in _ROLES[count]]
        if not all(sample in self._apply_template(samples, "") for sample in samples):
            raise InvalidRequestError(
                f"The chat template does not show messages with the role "
                f"{' and '.join(_ROLES[count])}. Name one that does with --chat-template."
            )


def too_long(length: str, tokens: int, limit: int) -> ContextLengthError:
    problem = f"An input has {length}. Shorten it, or set truncate_prompt_tokens to -1."
    return ContextLengthError(problem, "input", tokens, limit)


def _well_formed(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"A text has half a surrogate pair at character {error.start}."
        raise InvalidRequestError(message, "input") from None
    return text


def _longest_first(lengths: list[int], excess: int) -> list[int]:
    """How many tokens each text keeps, if `excess` must go and the longer text loses them first."""
    if (room := sum(lengths) - excess) < 1:
        raise InvalidRequestError(
            "The special tokens and any template leave no room for text. Raise "
            "truncate_prompt_tokens, or shorten the instruction.",
            "truncate_prompt_tokens",
        )
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def _cut(text: str, offsets: list[tuple[int, int]], keep: int, side: str) -> str:
    """Remove all but `keep` tokens. A character that spans several goes whole."""
    if keep == len(offsets):
        return text
    if side == "right":
        return text[: min(offsets[keep][0], len(text) - 1)]
    return text[max(offsets[-keep - 1][1], 1) :]
