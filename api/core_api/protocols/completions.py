"""/v1/completions."""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, StrictInt

from core import Logprob, RequestOutput
from core_api.errors import Json
from core_api.protocols.choices import Choices, finite, likeliest
from core_api.protocols.fields import Items, either
from core_api.protocols.generation import GenerationRequest
from core_api.run import Piece
from core_api.service import Service


class CompletionRequest(GenerationRequest):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = GenerationRequest.unsupported | {
        "reasoning_effort": (),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
    }

    prompt: Annotated[
        str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]],
        either("text, a list of token ids, or a list of either"),
    ]
    logprobs: Annotated[int | None, BeforeValidator(lambda n: None if n is False else n)] = Field(
        default=None, ge=0
    )
    echo: bool = False
    add_special_tokens: bool = True


async def answer_completion(service: Service, request: CompletionRequest) -> Choices:
    llm, model = service.llm, service.resolve(request.model)
    given: Any = request.prompt
    single = isinstance(given, str) or not given or isinstance(given[0], int)
    listed = [given] if single else given

    def prepare(prompt: Any) -> Json:
        if not isinstance(prompt, str):
            return {"prompt_token_ids": prompt}
        ids = llm.encode(prompt, add_special_tokens=request.add_special_tokens)
        return {"prompt": prompt, "prompt_token_ids": ids}

    tops = [request.prompt_logprobs, request.logprobs if request.echo else None]
    order = request.order(
        prompt_logprobs=max((top for top in tops if top is not None), default=None)
    )
    size = sum(map(len, listed))
    run = await service.start(order, len(listed), lambda: [*map(prepare, listed)], size)
    return _Completion(llm, request, model, run)


class _Cursor:
    """Counts the characters that tokens add up to, though one may span several of them."""

    def __init__(self) -> None:
        self.offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, data: bytes) -> None:
        self.offset += len(self._decoder.decode(data))


class _Completion(Choices):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _request: CompletionRequest

    @cached_property
    def _cursors(self) -> defaultdict[int, _Cursor]:
        return defaultdict(_Cursor)

    def content(self, piece: Piece) -> list[Json]:
        prompt, choice = piece.prompt, piece.output
        echoing = piece.first and self._request.echo
        echo = self._prompt_text(prompt) if echoing else ""
        if choice.logprobs is None:
            return [{"text": echo + choice.text, "logprobs": None}]

        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        cursor = self._cursors[piece.index]
        if echoing:
            self._tabulate(
                table, cursor, prompt.prompt_token_ids, prompt.prompt_logprobs or (), echo
            )
            cursor.offset = len(echo)
        self._tabulate(table, cursor, choice.token_ids, choice.logprobs, None)
        return [{"text": echo + choice.text, "logprobs": table}]

    def _prompt_text(self, prompt: RequestOutput) -> str:
        if prompt.prompt is None and self._tokenizer:
            return self._tokenizer.decode(prompt.prompt_token_ids)
        return prompt.prompt or ""

    def _tabulate(
        self,
        table: Json,
        cursor: _Cursor,
        tokens: list[int],
        positions: Sequence[dict[int, Logprob] | None],
        echo: str | None,
    ) -> None:
        tokenizer, top = self._tokenizer, self._request.logprobs or 0

        def name(token: int) -> str:
            return tokenizer.token_text(token) if tokenizer else f"token_id:{token}"

        for token, position in zip(tokens, positions, strict=True):
            table["tokens"].append(name(token))
            table["text_offset"].append(cursor.offset)
            if position is None:
                own, others = None, None
            else:
                own = finite(position[token].logprob)
                others = {name(i): finite(p.logprob) for i, p in likeliest(token, position, top)}
            table["token_logprobs"].append(own)
            table["top_logprobs"].append(others)
            if not tokenizer:
                continue
            # A special token, such as an added BOS, need not be in the text.
            shown = token not in tokenizer.special_ids or (
                not self._request.skip_special_tokens
                if echo is None
                else echo.startswith(name(token), cursor.offset)
            )
            if shown:
                cursor.advance(tokenizer.token_bytes(token))
