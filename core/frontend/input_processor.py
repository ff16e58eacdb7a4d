"""Validates a caller's prompts and parameters, and turns them into engine requests."""

import hashlib
import itertools
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any, NotRequired, TypedDict, TypeVar

from msgspec.structs import replace

from core.errors import ContextLengthError, InvalidRequestError
from core.frontend.assets import Assets
from core.frontend.chat import Message
from core.frontend.images.placement import PromptImages
from core.frontend.kv_transfer import read_params
from core.frontend.logits_processors import ProcessorRequest, check_token_ids
from core.frontend.params import SamplingParams
from core.frontend.request_state import RequestState
from core.frontend.structured_outputs import GrammarBuilder
from core.frontend.tools import Tool
from core.messages import EngineRequest, Sampling
from core.settings import EngineSettings

T = TypeVar("T")
GREEDY_BELOW = 1e-5
_CHARACTERS_PER_TOKEN = 8  # an overestimate for nearly any text


class PromptDict(TypedDict):
    """A prompt as text, as token ids, or as both. Given both, the ids are used."""

    prompt: NotRequired[str]
    prompt_token_ids: NotRequired[list[int]]
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    """Under "image", an image or a list of them: one for each placeholder in the prompt."""


Prompt = str | list[int] | PromptDict
Prompts = Prompt | Sequence[Prompt]
Params = SamplingParams | Sequence[SamplingParams] | None
Conversations = Sequence[Message] | Sequence[Sequence[Message]]


@dataclass
class _Shared:
    """What the prompts of one call have in common. Each may be large, so it is made only once."""

    samplings: dict[tuple[int, str], Sampling] = field(default_factory=dict)
    """By the identity of their `SamplingParams`, and where the prompt leaves the reasoning."""
    grammars: dict[str, str] = field(default_factory=dict)
    salts: dict[str, bytes] = field(default_factory=lambda: {"": b""})


class InputProcessor:
    """Renders chats, tokenises prompts, fills in sampling defaults and assigns request ids.

    The engine trusts its requests, so anything that could harm it is refused here.
    """

    def __init__(self, assets: Assets, settings: EngineSettings, max_model_len: int) -> None:
        self._assets = assets
        self._vocab_size: int = assets.source.config["vocab_size"]
        self._max_logprobs = min(settings.max_logprobs, self._vocab_size)
        if settings.max_logprobs < 0:
            self._max_logprobs = self._vocab_size
        self._max_model_len = max_model_len
        self._seeds = random.Random(settings.seed)
        self._ids = itertools.count()
        self._transfer_config = settings.kv_transfer_config
        self._grammar_builder = GrammarBuilder(assets)

    @property
    def takes_images(self) -> bool:
        return not self._assets.images.refusal

    def close(self) -> None:
        self._grammar_builder.close()

    def accept(
        self, prompts: Prompts, params: Params, priority: int | Sequence[int]
    ) -> list[RequestState]:
        """Return a state for each prompt. If any is invalid, this raises and none is accepted."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            listed: list[Any] = [prompts]
        else:
            listed = list(prompts)
            listed = [listed] if listed and isinstance(listed[0], Integral | float) else listed
        each_params = per_prompt(params or SamplingParams(), len(listed), "sampling_params")
        priorities = per_prompt(priority, len(listed), "priority")
        rows, shared = zip(listed, each_params, priorities, strict=True), _Shared()
        return [self._accept_prompt(shared, index, *row) for index, row in enumerate(rows)]

    def render(
        self,
        messages: Conversations,
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any] | None,
        tools: Sequence[Tool] | None,
    ) -> list[str]:
        """Apply the chat template to one conversation, or to each of a list of them."""
        if not self._assets.chat_template:
            raise InvalidRequestError("Chat needs a tokenizer. Start with --tokenizer.", "messages")
        several = len(messages) > 0 and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        options = (add_generation_prompt, continue_final_message, variables or {}, tools)
        return [self._assets.chat_template.render(each, *options) for each in conversations]

    def chat_prompts(self, texts: list[str]) -> list[PromptDict]:
        # The template writes whatever special tokens the model expects, BOS included.
        return [{"prompt": text, "prompt_token_ids": self.encode(text, False)} for text in texts]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenise a prompt.

        A huge text could take minutes and gigabytes. So growing prefixes are tokenised first, and
        the text is refused as soon as one of them exceeds the context.
        """
        if not (tokenizer := self._assets.tokenizer):
            message = "There is no tokenizer: send token ids, or start with --tokenizer."
            raise InvalidRequestError(message, "prompt")
        size = _CHARACTERS_PER_TOKEN * (self._max_model_len + 1024)
        while 2 * size < len(text):
            if (count := len(tokenizer.encode(text[:size], False))) > self._max_model_len + 1024:
                raise self._too_long(f"{len(text)} characters", count)
            size *= 2
        return tokenizer.encode(text, add_special_tokens)

    def _too_long(self, length: str, tokens: int) -> ContextLengthError:
        problem = f"The prompt has {length}, and the output needs room too. Shorten it."
        limit = self._max_model_len
        return ContextLengthError(problem, "prompt", max(tokens, limit + 1), limit)

    def _accept_prompt(
        self, shared: _Shared, index: int, prompt: Any, params: Any, priority: Any
    ) -> RequestState:
        if not isinstance(params, SamplingParams):
            message = f"sampling_params should be a SamplingParams, not a {type(params).__name__}."
            raise InvalidRequestError(message, "sampling_params")
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        well_formed = isinstance(text, str) if ids is None else not isinstance(ids, str | bytes)
        if prompt.keys() - PromptDict.__annotations__ or not well_formed:
            message = 'A prompt is text, token ids, or a dict with "prompt" or "prompt_token_ids".'
            raise InvalidRequestError(message, "prompt")
        images = PromptImages.of(prompt, self._assets.images)
        if ids is None:
            tokenizer = self._assets.tokenizer
            whole = images.expand_text(text or "", tokenizer) if images and tokenizer else text
            ids = self.encode(whole or "")
        tokens = self._token_ids(ids, "prompt")
        if images:
            tokens = images.expand_tokens(tokens, partial(self.encode, add_special_tokens=False))
        if not tokens:
            raise InvalidRequestError("The prompt is empty. Send at least one token.", "prompt")
        if not isinstance(priority, Integral) or abs(int(priority)) >= 2**63:
            raise InvalidRequestError("priority should be an integer within 64 bits.", "priority")

        max_tokens = self._max_tokens(params, len(tokens))
        phase = self._reasoning_phase(params, tokens)
        if (key := (id(params), phase)) not in shared.samplings:
            shared.samplings[key] = self._sampling(params, phase)
        sampling = replace(shared.samplings[key], max_tokens=max_tokens)
        grammar, vocabulary = self._grammar_builder.build(params, tokens)
        grammar = shared.grammars.setdefault(grammar, grammar)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        if (salt := str(prompt.get("cache_salt") or "")) not in shared.salts:
            shared.salts[salt] = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
        ids = [next(self._ids) for _ in range(params.n)]
        parent_id, requests = ids[0] if params.n > 1 else None, []
        for choice, request_id in enumerate(ids):
            digest = hashlib.sha256(f"{seed} {choice}".encode()).digest()
            choice_seed = int.from_bytes(digest[:8]) - 2**63
            # The prompt's logprobs are the same for every choice, so only the first computes them.
            prompt_logprobs = None if choice else params.prompt_logprobs
            choice_sampling = replace(sampling, seed=choice_seed, prompt_logprobs=prompt_logprobs)
            fields = (request_id, tokens, choice_sampling, int(priority), shared.salts[salt])
            requests.append(
                EngineRequest(*fields, grammar=grammar, vocabulary=vocabulary, parent_id=parent_id)
            )
        if images:
            spans = images.spans(tokens)
            requests = [replace(request, images=spans) for request in requests]
        if transfer := read_params(params, index, self._transfer_config):
            others = replace(transfer, hold=False)  # one lease serves every choice
            requests = [
                replace(r, kv_transfer=others if r.id > ids[0] else transfer) for r in requests
            ]
        return RequestState(index, text, requests, params.model_copy(), self._assets.tokenizer)

    def _resolved(self, params: SamplingParams, name: str) -> Any:
        value = getattr(params, name)
        return self._assets.defaults.get(name) if value is None else value

    def _max_tokens(self, params: SamplingParams, prompt_len: int) -> int:
        room, wanted = self._max_model_len - prompt_len, self._resolved(params, "max_tokens")
        if room < (0 if wanted == 0 else 1):
            raise self._too_long(f"{prompt_len} tokens", prompt_len)
        max_tokens = room if wanted is None else min(wanted, room)
        if params.min_tokens > max_tokens:
            message = (
                f"min_tokens is {params.min_tokens}, but at most {max_tokens} can be generated."
            )
            raise InvalidRequestError(message, "min_tokens")
        return max_tokens

    def _sampling(self, params: SamplingParams, phase: str) -> Sampling:
        """The parameters that do not depend on the prompt or the choice."""
        resolved = partial(self._resolved, params)
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > self._max_logprobs:
                message = f"--max-logprobs allows at most {self._max_logprobs} alternatives."
                raise InvalidRequestError(message, name)
        if params.stop and not self._assets.tokenizer:
            raise InvalidRequestError("Stop strings need a tokenizer. Use stop_token_ids.", "stop")

        stops = frozenset(self._token_ids(params.stop_token_ids, "stop_token_ids"))
        stops |= frozenset() if params.ignore_eos else self._assets.eos_ids
        values = {
            "temperature": resolved("temperature")
            if resolved("temperature") >= GREEDY_BELOW
            else 0,
            "top_k": resolved("top_k") if 0 < resolved("top_k") < self._vocab_size else 0,
            **{name: resolved(name) for name in ("top_p", "min_p", "repetition_penalty")},
        }
        sampling = Sampling(
            max_tokens=0,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            stop_token_ids=stops,
            logprobs=params.logprobs,
            **values,
        )
        filled, assets = (
            params.model_copy(update=values | {"stop_token_ids": sorted(stops)}),
            self._assets,
        )
        request = ProcessorRequest(
            filled, self._vocab_size, assets.tokenizer, assets.reasoning_syntax, phase
        )
        return assets.logits_processors.add_arguments(sampling, request)

    def _reasoning_phase(self, params: SamplingParams, prompt: list[int]) -> str:
        """It is read from the prompt only for a request whose processors may need it."""
        tokenizer, syntax = self._assets.tokenizer, self._assets.reasoning_syntax
        needed = params.thinking_token_budget is not None or params.extra_args
        return (
            syntax.phase(tokenizer.tail(prompt)) if needed and tokenizer and syntax else "optional"
        )

    def _token_ids(self, values: Iterable[Any], param: str) -> list[int]:
        return check_token_ids(values, self._vocab_size, param)


def per_prompt(value: T | Sequence[T], count: int, name: str) -> Sequence[T]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        message = f"There are {count} prompts but {len(value)} {name}. Give one, or one for each."
        raise InvalidRequestError(message, name)
    return value
