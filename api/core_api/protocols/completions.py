"""OpenAI's /v1/completions."""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, StrictInt

from core import Logprob, RequestOutput
from core_api.errors import Json
from core_api.generation import ChoiceDelta
from core_api.protocols.choices import ChoicesBuilder, finite, likeliest
from core_api.protocols.fields import Items, either
from core_api.protocols.generation_request import GenerationRequest
from core_api.service import Service


class CompletionRequest(GenerationRequest):
    """The body of a completion request."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = GenerationRequest.unsupported | {
        **dict.fromkeys(("reasoning", "reasoning_effort", "thinking"), ()),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("tools", "functions", "documents"), ([],)),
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

    @property
    def returns_prompt(self) -> bool:
        return self.echo or super().returns_prompt


async def answer_completion(service: Service, request: CompletionRequest) -> ChoicesBuilder:
    llm, model = service.llm, service.resolve_model(request.model)
    given: Any = request.prompt
    single = isinstance(given, str) or not given or isinstance(given[0], int)
    listed = [given] if single else given

    def prepare(prompt: Any) -> Json:
        if not isinstance(prompt, str):
            return {"prompt_token_ids": service.truncate(prompt, options)}
        ids = service.encode(prompt, request.add_special_tokens, options)
        return {"prompt_token_ids": ids} | ({} if options.truncate_to else {"prompt": prompt})

    counts = [request.prompt_logprobs, request.logprobs if request.echo else None]
    options = request.options(
        prompt_logprobs=max((top for top in counts if top is not None), default=None)
    )
    size = sum(map(len, listed))
    generation = await service.start(options, len(listed), lambda: [*map(prepare, listed)], size)
    return _CompletionBuilder(llm, request, model, generation)


class _TextOffset:
    """Tracks `text_offset`, in characters. One character may span several tokens."""

    def __init__(self) -> None:
        self.offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, data: bytes) -> None:
        self.offset += len(self._decoder.decode(data))


class _CompletionBuilder(ChoicesBuilder):
    """Formats a generation as a text completion, or as its stream of chunks."""

    id_prefix, object_name, chunk_object_name = "cmpl", "text_completion", "text_completion"
    _request: CompletionRequest

    @cached_property
    def _offsets(self) -> defaultdict[int, _TextOffset]:
        return defaultdict(_TextOffset)

    def content(self, delta: ChoiceDelta) -> list[Json]:
        prompt, choice = delta.prompt, delta.output
        echoing = delta.first and self._request.echo
        echo = self._prompt_text(prompt) if echoing else ""
        if choice.logprobs is None:
            return [{"text": echo + choice.text, "logprobs": None}]

        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        text_offset = self._offsets[delta.index]
        if echoing:
            self._add_logprobs(
                table, text_offset, prompt.prompt_token_ids, prompt.prompt_logprobs or (), echo
            )
            text_offset.offset = len(echo)
        self._add_logprobs(table, text_offset, choice.token_ids, choice.logprobs, None)
        return [{"text": echo + choice.text, "logprobs": table}]

    def _prompt_text(self, prompt: RequestOutput) -> str:
        if prompt.prompt is None and self._tokenizer:
            return self._tokenizer.decode(prompt.prompt_token_ids)
        return prompt.prompt or ""

    def _add_logprobs(
        self,
        table: Json,
        text_offset: _TextOffset,
        tokens: list[int],
        positions: Sequence[dict[int, Logprob] | None],
        echo: str | None,
    ) -> None:
        """Append these tokens to `table`. `echo` is their text if they are the prompt's."""
        tokenizer, top = self._tokenizer, self._request.logprobs or 0

        def name(token: int) -> str:
            as_text = not self._request.return_tokens_as_token_ids
            return tokenizer.token_text(token) if tokenizer and as_text else f"token_id:{token}"

        for token, position in zip(tokens, positions, strict=True):
            table["tokens"].append(name(token))
            table["text_offset"].append(text_offset.offset)
            if position is None:
                logprob, top_logprobs = None, None
            else:
                logprob = finite(position[token].logprob)
                top_logprobs = {
                    name(i): finite(p.logprob) for i, p in likeliest(token, position, top)
                }
            table["token_logprobs"].append(logprob)
            table["top_logprobs"].append(top_logprobs)
            if not tokenizer:
                continue
            # A special token, such as an added BOS, need not be in the text.
            in_text = token not in tokenizer.special_ids or (
                not self._request.skip_special_tokens
                if echo is None
                else echo.startswith(tokenizer.token_text(token), text_offset.offset)
            )
            if in_text:
                text_offset.advance(tokenizer.token_bytes(token))
