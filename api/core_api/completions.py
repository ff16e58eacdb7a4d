"""/v1/completions."""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt

from core import AsyncLLM, CompletionOutput, Logprob, RequestOutput
from core_api.replies import Json, Reply, finite, likeliest
from core_api.requests import GenerationRequest, either, tokenize


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        str | list[StrictInt] | list[str] | list[list[StrictInt]],
        either("text, a list of token ids, or a list of either"),
    ]
    logprobs: Annotated[int | None, BeforeValidator(lambda n: None if n is False else n)] = Field(
        default=None, ge=0
    )
    echo: bool = False
    add_special_tokens: bool = True


async def answer_completion(llm: AsyncLLM, request: CompletionRequest, model: str) -> Reply:
    given: Any = request.prompt
    single = isinstance(given, str) or not given or isinstance(given[0], int)
    listed = [given] if single else given

    def prepare(prompt: Any) -> Any:
        if not isinstance(prompt, str):
            return {"prompt_token_ids": prompt, "cache_salt": request.cache_salt}
        ids = llm.encode(prompt, add_special_tokens=request.add_special_tokens)
        return {"prompt": prompt} | prepare(ids)

    characters = sum(len(prompt) for prompt in listed if isinstance(prompt, str))
    prompts = await tokenize(lambda: [prepare(prompt) for prompt in listed], characters)
    for prompt in prompts:
        request.check_room(len(prompt["prompt_token_ids"]), llm.max_model_len)

    tops = [request.prompt_logprobs, request.logprobs if request.echo else None]
    prompt_top = max((top for top in tops if top is not None), default=None)
    params = request.sampling_params(prompt_logprobs=prompt_top)
    return _Completion(
        llm, request, model, llm.generate(prompts, params, priority=request.priority)
    )


class _Cursor:
    """Counts the characters that tokens add up to, though one may span several of them."""

    def __init__(self) -> None:
        self.offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, data: bytes) -> None:
        self.offset += len(self._decoder.decode(data))


class _Completion(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _request: CompletionRequest

    @cached_property
    def _cursors(self) -> defaultdict[int, _Cursor]:
        return defaultdict(_Cursor)

    def content(
        self, index: int, prompt: RequestOutput, choice: CompletionOutput, first: bool
    ) -> Json:
        echoing = first and self._request.echo
        echo = self._prompt_text(prompt) if echoing else ""
        if choice.logprobs is None:
            return {"text": echo + choice.text, "logprobs": None}

        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        cursor = self._cursors[index]
        if echoing:
            self._tabulate(
                table, cursor, prompt.prompt_token_ids, prompt.prompt_logprobs or (), echo
            )
            cursor.offset = len(echo)
        self._tabulate(table, cursor, choice.token_ids, choice.logprobs, None)
        return {"text": echo + choice.text, "logprobs": table}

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
