"""Turns the inputs of `embed`, `score` and `classify` into engine requests, and back into outputs.

To the engine, each input is a prompt that generates nothing, and whose last output has a vector.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from core.errors import CoreError, InvalidRequestError
from core.frontend.assets import Assets
from core.frontend.control_tokens import ChatPrompt
from core.frontend.input_processor import InputProcessor, Prompts
from core.frontend.logits_processors import check_token_ids
from core.frontend.params import SamplingParams
from core.frontend.pooling.outputs import PoolingOutput, PoolingRequestOutput
from core.frontend.pooling.params import PoolingParams
from core.frontend.pooling.texts import TextEncoder, Tokens, too_long
from core.frontend.request_state import RequestState
from core.loading.pooling import Activation, Pooling
from core.settings import EngineSettings

ScoreInputs = str | Sequence[str]
Vector = NDArray[np.float32]

_NO_OUTPUT = SamplingParams(max_tokens=0, detokenize=False, seed=0)


class PoolingBatch(NamedTuple):
    """The prompts of one call, and the function that gives its outputs once they have finished."""

    states: list[RequestState]
    outputs: Callable[[], list[PoolingRequestOutput]]


class PoolingProcessor:
    """Checks that the model can do a task, and prepares its prompts. Any thread may call it."""

    def __init__(
        self, assets: Assets, settings: EngineSettings, max_model_len: int, inputs: InputProcessor
    ) -> None:
        self._pooling, self._inputs, self._max_len = assets.source.pooling, inputs, max_model_len
        self._config, self._encoder = assets.source.config, None
        if self._pooling and assets.tokenizer:
            template = assets.chat_template.text if assets.chat_template else ""
            self._encoder = TextEncoder(
                assets.tokenizer, template, self._pooling, settings, max_model_len
            )

    def refuse_generation(self) -> None:
        if pooling := self._pooling:
            task = "classifies or scores" if pooling.labels else "embeds"
            other = "" if pooling.encoder else ", or start with --runner generate"
            routes = "/classify, /score or /v1/rerank" if pooling.labels else "/v1/embeddings"
            message = f"This model {task}, and generates no text. Use {routes}{other}."
            raise InvalidRequestError(message, "model")

    def embed(self, prompts: Prompts, params: PoolingParams, priority: int = 0) -> PoolingBatch:
        if self._check(params).labels:
            message = "This model classifies or scores. To embed, start it with --convert embed."
            raise InvalidRequestError(message, "model")
        return self._batch(self._tokenize(prompts, params), params, priority)

    def classify(self, prompts: Prompts, params: PoolingParams, priority: int = 0) -> PoolingBatch:
        if not self._check(params).labels:
            message = "This model embeds, and has no labels. To classify, serve a classifier."
            raise InvalidRequestError(message, "model")
        return self._batch(self._tokenize(prompts, params), params, priority)

    def score(
        self, queries: ScoreInputs, documents: ScoreInputs, params: PoolingParams, priority: int = 0
    ) -> PoolingBatch:
        """A cross-encoder reads each pair. An embedding model gives the cosine of its two texts."""
        if (labels := len(self._check(params).labels)) > 1:
            message = f"This model has {labels} labels, and a score needs one. Use /classify."
            raise InvalidRequestError(message, "model")
        firsts, seconds = _as_texts(queries, "queries"), _as_texts(documents, "documents")
        if len(firsts) not in (1, len(seconds)):
            raise InvalidRequestError(
                f"There are {len(firsts)} queries and {len(seconds)} documents. Send one query, or "
                "one for each document.",
                "queries",
            )
        encode, repeats = self._text_encoder().encode, len(seconds) if len(firsts) == 1 else 1
        if labels:
            pairs = [*zip(firsts * repeats, seconds, strict=True)]
            return self._batch(encode(pairs, params), params, priority)
        params = params.model_copy(update={"use_activation": True})
        plain = params.model_copy(update={"prompt_name": None, "instruction": None})
        prompts = encode([*zip(firsts)], params) + encode([*zip(seconds)], plain)
        states, embeddings = self._batch(prompts, params, priority)

        def cosines() -> list[PoolingRequestOutput]:
            outputs = embeddings()
            return [*map(_cosine, outputs[: len(firsts)] * repeats, outputs[len(firsts) :])]

        return PoolingBatch(states, cosines)

    def _check(self, params: PoolingParams) -> Pooling:
        if not (pooling := self._pooling):
            raise InvalidRequestError(
                "This model generates text. To embed with it, start it with --runner pooling.",
                "model",
            )
        if wanted := params.dimensions:
            listed = self._config.get("matryoshka_dimensions")
            if pooling.labels:
                raise InvalidRequestError("Only an embedding has dimensions.", "dimensions")
            if wanted > pooling.width or (listed and wanted not in listed):
                allowed = f"one of {listed}" if listed else f"at most {pooling.width}"
                message = f"dimensions is {wanted}, and for this model should be {allowed}."
                raise InvalidRequestError(message, "dimensions")
        return pooling

    def _text_encoder(self) -> TextEncoder:
        if not self._encoder:
            message = "There is no tokenizer: send token ids, or start with --tokenizer."
            raise InvalidRequestError(message, "input")
        return self._encoder

    def _tokenize(self, prompts: Prompts, params: PoolingParams) -> list[Tokens]:
        single = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
        listed: list[Any] = [prompts] if single else list(prompts)
        listed = [listed] if listed and isinstance(listed[0], Integral | float) else listed
        inputs = [*map(_content, listed)]
        for index, each in enumerate(inputs):
            if isinstance(each, ChatPrompt):
                inputs[index] = self._text_encoder().encode_chat(each, params)
        texts = [(each,) for each in inputs if isinstance(each, str)]
        encoded = iter(self._text_encoder().encode(texts, params) if texts else ())
        return [next(encoded) if isinstance(x, str) else self._given_ids(x, params) for x in inputs]

    def _given_ids(self, given: Any, params: PoolingParams) -> Tokens:
        ids = check_token_ids(given, self._config["vocab_size"], "input")
        if wanted := params.truncate_prompt_tokens:
            keep = self._max_len if wanted < 0 else min(wanted, self._max_len)
            ids = ids[:keep] if params.truncation_side == "right" else ids[-keep:]
        if len(ids) > self._max_len:
            raise too_long(f"{len(ids)} tokens", len(ids), self._max_len)
        return Tokens(ids)

    def _batch(self, prompts: list[Tokens], params: PoolingParams, priority: int) -> PoolingBatch:
        assert self._pooling
        if not all(each.ids for each in prompts):
            raise InvalidRequestError("An input is empty. Send at least one token.", "input")
        salted: Any = [
            {"prompt_token_ids": p.ids, "cache_salt": params.cache_salt} for p in prompts
        ]
        states = self._inputs.accept(salted, _NO_OUTPUT, priority)
        size, last = self._config["vocab_size"], self._config.get("type_vocab_size", 1) - 1
        for state, (ids, segments) in zip(states, prompts, strict=True):
            if segments and self._pooling.encoder:  # see `ModelEntry.encoder`
                packed = [i + size * min(s, last) for i, s in zip(ids, segments, strict=True)]
                state.requests = [replace(state.requests[0], prompt=packed)]
        finish = partial(_output, self._pooling, params)
        return PoolingBatch(states, lambda: [*map(finish, states)])


def _content(prompt: Any) -> Any:
    """A prompt's text or token ids."""
    if not isinstance(prompt, Mapping):
        return None if isinstance(prompt, bytes) else prompt
    if not prompt or prompt.keys() - {"prompt", "prompt_token_ids"}:
        raise InvalidRequestError(
            'A prompt is text, token ids, or a dict with only "prompt" or "prompt_token_ids". '
            "cache_salt goes in PoolingParams.",
            "input",
        )
    return prompt.get("prompt_token_ids", prompt.get("prompt"))


def _as_texts(value: Any, name: str) -> list[str]:
    listed = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    texts = list(value) if listed else [value]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequestError(f"{name} should be a text, or a list of texts.", name)
    return texts


def _output(pooling: Pooling, params: PoolingParams, state: RequestState) -> PoolingRequestOutput:
    if not state.pooled:
        if state.take().outputs[0].finish_reason == "abort":
            raise InvalidRequestError("It was aborted by sleep or a weight update. Send it again.")
        raise CoreError("An input stopped the engine each time that it ran. The log has the cause.")
    vector = np.frombuffer(state.pooled, np.float32)[: params.dimensions or pooling.dimensions]
    if not np.isfinite(vector).all():
        raise CoreError("The model's result is not finite. Start it with a wider --dtype.")
    label = pooling.labels[vector.argmax()] if pooling.labels else None
    activates = pooling.use_activation if params.use_activation is None else params.use_activation
    data, taken = _activate(vector, pooling.activation if activates else "identity"), state.take()
    return PoolingRequestOutput(
        taken.request_id,
        PoolingOutput(data, label),
        taken.prompt_token_ids,
        taken.num_cached_tokens,
    )


def _activate(vector: Vector, activation: Activation) -> Vector:
    x = vector.astype(np.float64)
    if activation == "normalize":
        x /= max(np.square(x).sum() ** 0.5, 1e-12)
    elif activation == "sigmoid":
        x = np.exp(-np.logaddexp(0, -x))
    elif activation == "softmax":
        x = np.exp(x - np.logaddexp.reduce(x))
    return x.astype(np.float32)


def _cosine(query: PoolingRequestOutput, document: PoolingRequestOutput) -> PoolingRequestOutput:
    return PoolingRequestOutput(
        document.request_id,
        PoolingOutput((query.outputs.data * document.outputs.data).sum(keepdims=True)),
        query.prompt_token_ids + document.prompt_token_ids,
        query.num_cached_tokens + document.num_cached_tokens,
    )
