"""Admission control and limits: the path by which every protocol reaches the engine."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from core import AsyncLLM, LoRARequest, PoolingJob, RequestOutput, SamplingParams
from core.errors import ContextLengthError, InvalidRequestError
from core_api.errors import ApiError, retry_later
from core_api.generation import OutputStream
from core_api.pooled import PooledOutputs
from core_api.request_queue import RequestQueue
from core_api.request_record import current_request
from core_api.response_store import ResponseStore
from core_api.settings import ServeSettings, ServiceSettings

T = TypeVar("T")
_MAX_INLINE_WORK = 2000  # work is measured in characters of prompt
_WORK_PER_CHOICE = 200
_WORK_PER_WORD = 50
WORK_OF_IMAGES = 1 << 50
"""The size of work that decodes images, and may wait for other servers to send them."""
_image_threads = ThreadPoolExecutor(64, "core-api-images")  # so that no text waits behind those


@dataclass(frozen=True)
class RequestOptions:
    """Everything that the engine needs to know about a request, except its prompts."""

    params: SamplingParams
    priority: int = 0
    cache_salt: str = ""
    max_tokens_field: str | None = None
    """The request field that set max_tokens. If this is given and the context cannot hold that many
    tokens, the request is refused. Otherwise its output just ends with the context."""
    truncate_to: int | None = None
    """The most tokens of a prompt to keep. -1 is as many as leave room for the output."""
    truncation_side: Literal["left", "right"] = "left"
    returns_prompt: bool = False
    """Whether each choice of the response repeats its prompt."""
    model: str | None = None
    """One of the base model's names, or the name of a LoRA adapter."""


class Service:
    """Wraps an `AsyncLLM` with the server's model names, request limits and queue limits."""

    def __init__(
        self,
        llm: AsyncLLM,
        settings: ServiceSettings,
        max_queue: int | None,
        max_queued_tokens: int | None = None,
    ) -> None:
        self.llm, self.settings = llm, settings
        images = settings.max_open_image_bytes if isinstance(settings, ServeSettings) else None
        self._queue = RequestQueue(max_queue, max_queued_tokens, images, lambda: llm.stats.running)
        self.names = settings.served_model_name or [llm.model_name]
        self.draining = False
        # A batch stores nothing, since none of its lines can know another's id.
        stored = settings.max_stored_response_bytes if isinstance(settings, ServeSettings) else 0
        self.responses = ResponseStore(stored)
        # A new grammar blocks its thread while it compiles. With many threads, requests whose
        # grammars are already cached do not wait behind those.
        self._grammar_threads = ThreadPoolExecutor(128, "core-api-grammars")

    @property
    def adapters(self) -> Mapping[str, LoRARequest]:
        return self.llm.loras if self.settings.enable_lora else {}

    def resolve_model(self, model: str | None) -> str:
        """Return the model name to put in the response, or raise a 404."""
        if model and model not in self.names and model not in self.adapters:
            served = ", ".join([*self.names, *self.adapters])
            message = f"The model {model[:200]!r} is not served here. Use {served}."
            raise ApiError(404, message, "model", "model_not_found")
        return model or self.names[0]

    async def start(
        self,
        options: RequestOptions,
        count: int,
        prompts: Callable[[], list[dict[str, Any]]],
        size: int,
    ) -> OutputStream:
        """Admit a request, and start generating.

        `prompts` tokenises its `count` prompts. `size`, their total length in characters or tokens,
        decides whether that runs on the event loop or on a thread.
        """
        params, choices = options.params, count * options.params.n
        self._check_limits(params, choices)
        self._admit(choices)
        lengths: list[int] = []
        image_sizes: list[int] = []
        image_bytes = 0  # once the queue has counted them

        def accept() -> AsyncGenerator[RequestOutput, None]:
            self._check_grammar(params)
            salted = [prompt | {"cache_salt": options.cache_salt} for prompt in prompts()]
            for prompt in salted:
                lengths.append(len(prompt["prompt_token_ids"]))
                self._check_context(options, lengths[-1])
                images = getattr(prompt.get("prompt"), "images", ())  # a rendered chat has them
                image_sizes.extend(image.nbytes for image in images)
            if params.prompt_logprobs is not None:
                entries = (1 + params.prompt_logprobs) * sum(lengths)
                self._check("prompt_logprobs", entries, "prompt logprobs", "max_response_logprobs")
            if options.returns_prompt:
                copies = (params.n - 1) * (1 + (params.prompt_logprobs or 0))
                what = "prompt tokens and alternatives to repeat in further choices"
                self._check("n", copies * sum(lengths), what, "max_repeated_tokens")
            name = self.resolve_model(options.model)
            adapter = None if name in self.names else LoRARequest(name)
            checked: Any = salted
            return self.llm.generate(
                checked, params, priority=options.priority, lora_request=adapter
            )

        try:
            if params.structured_outputs:
                outputs = await asyncio.wrap_future(self._grammar_threads.submit(accept))
            else:
                size += len(params.logit_bias or ()) + len(params.stop_token_ids)
                size += len(params.allowed_token_ids or ()) + len(params.dry_sequence_breaker_ids)
                size += _WORK_PER_WORD * (len(params.bad_words) + len(params.dry_sequence_breakers))
                outputs = await offload_if_large(accept, size + _WORK_PER_CHOICE * choices)
            self._queue.add_images(sum(image_sizes))
            image_bytes = sum(image_sizes)
            self._queue.add_tokens(sum(lengths))
        except BaseException:
            self._queue.release(choices, 0, image_bytes)
            raise
        logprobs = self.settings.max_response_logprobs
        generation = OutputStream(outputs, lengths, params.n, self._queue, logprobs, image_bytes)
        if record := current_request.get():
            record.params, record.generation = params, generation
        return generation

    async def start_pooling(
        self, param: str, count: int, prepare: Callable[[], PoolingJob], size: int
    ) -> PooledOutputs:
        """As `start`, for the `count` inputs in the field `param`, which `prepare` tokenises."""
        self._check(param, count, "inputs", "max_choices")
        self._check(param, size, "characters, with a query for each document", "max_body_bytes")
        self._admit(count)
        try:
            job = await offload_if_large(prepare, size + _WORK_PER_CHOICE * count)
            self._queue.add_tokens(sum(job.prompt_lengths))
        except BaseException:
            self._queue.release(count, 0)
            raise
        outputs = PooledOutputs(job, count, self._queue)
        if record := current_request.get():
            record.generation = outputs
        return outputs

    def encode(self, text: str, add_special_tokens: bool, options: RequestOptions) -> list[int]:
        """Tokenise a prompt, and truncate it if the request asks for that."""
        if options.truncate_to is None:
            return self.llm.encode(text, add_special_tokens=add_special_tokens)
        return self.truncate(self.tokenize(text, add_special_tokens), options)

    def truncate(self, tokens: list[int], options: RequestOptions) -> list[int]:
        if (keep := options.truncate_to) is None:
            return tokens
        if keep == -1:
            keep = max(self.llm.max_model_len - (options.params.max_tokens or 1), 1)
        return tokens[-keep:] if options.truncation_side == "left" else tokens[:keep]

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenise any text, even one that is too long to be a prompt."""
        if not self.llm.tokenizer:
            raise InvalidRequestError("There is no tokenizer. Start with --tokenizer.")
        if len(text) > (limit := self.settings.max_tokenize_chars):
            message = f"The text has {len(text)} characters, and --max-tokenize-chars is {limit}."
            raise ApiError(413, message)
        return self.llm.tokenizer.encode(text, add_special_tokens)

    def _admit(self, choices: int) -> None:
        self.llm.check_health()
        if self.draining:
            raise retry_later(503, "The server is shutting down. Try another.", 1)
        self._queue.add_choices(choices)

    def _check_limits(self, params: SamplingParams, choices: int) -> None:
        longest = max(map(len, params.stop), default=0)
        self._check("n", choices, "choices (prompts times n)", "max_choices")
        self._check("stop", len(params.stop), "stop strings", "max_stops")
        self._check("stop", longest, "characters in a stop string", "max_stop_length")

    def _check_grammar(self, params: SamplingParams) -> None:
        if constraint := params.structured_outputs:
            parts = (part for part in vars(constraint).values() if part)
            texts = (p if isinstance(p, str) else json.dumps(p, ensure_ascii=False) for p in parts)
            self.check_schema_size(sum(len(text.encode()) for text in texts))

    def check_schema_size(self, size: int) -> None:
        self._check("structured_outputs", size, "bytes of schema", "max_schema_bytes")

    def _check(self, param: str, amount: int, of: str, setting: str) -> None:
        if amount > (limit := getattr(self.settings, setting)):
            flag = setting.replace("_", "-")
            message = f"The request has {amount} {of}, and --{flag} is {limit}."
            raise InvalidRequestError(message, param)

    def _check_context(self, options: RequestOptions, prompt_len: int) -> None:
        wanted, context = options.params.max_tokens, self.llm.max_model_len
        if options.max_tokens_field and wanted and prompt_len < context < prompt_len + wanted:
            problem = (
                f"The prompt has {prompt_len} and {options.max_tokens_field} is {wanted}. Shorten "
                f"the prompt, or ask for at most {context - prompt_len}."
            )
            raise ContextLengthError(
                problem, options.max_tokens_field, prompt_len + wanted, context
            )


async def offload_if_large(work: Callable[[], T], size: int) -> T:
    """Run small work here, and large work on a thread, where it does not stall other streams."""
    if size >= WORK_OF_IMAGES:
        return await asyncio.wrap_future(_image_threads.submit(work))
    return work() if size < _MAX_INLINE_WORK else await asyncio.to_thread(work)
