"""OpenAI's /v1/embeddings, and vLLM's /classify, /score and /rerank."""

import base64
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np

from core import PoolingJob, PoolingOutput
from core.errors import InvalidRequestError
from core_api.errors import Json
from core_api.http_response import BodyBuilder
from core_api.pooled import PooledOutputs
from core_api.protocols.pooling_requests import (
    ClassifyRequest,
    EmbeddingRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from core_api.service import Service, offload_if_large

_BYTE_ORDERS = {"native": "=", "little": "<", "big": ">"}
_TYPES = {"float32": "f4", "float16": "f2"}
_VALUES_PER_CHARACTER = 16  # how many can be written in the time that one takes to tokenise

Results = Callable[[list[PoolingOutput]], Json]


class PoolingBuilder(BodyBuilder):
    """Writes a response whose `results` differ by route."""

    def __init__(self, pooled: PooledOutputs, model: str, prefix: str, results: Results) -> None:
        self.generation = pooled
        self._pooled, self._model, self._prefix, self._results = pooled, model, prefix, results

    async def build(self) -> bytes:
        outputs = await self._pooled.wait()
        size = sum(len(each.data) for each in outputs) // _VALUES_PER_CHARACTER
        return await offload_if_large(partial(self._encode, outputs), size)

    def _encode(self, outputs: list[PoolingOutput]) -> bytes:
        tokens = self._pooled.prompt_tokens
        body = {
            "id": f"{self._prefix}-{secrets.token_hex(16)}",
            "object": "list",
            "created": int(time.time()),
            "model": self._model,
            **self._results(outputs),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        return msgspec.json.encode(body)


async def answer_embeddings(service: Service, request: EmbeddingRequest) -> BodyBuilder:
    dtype = np.dtype(_BYTE_ORDERS[request.endianness] + _TYPES[request.embed_dtype])

    def encode(output: PoolingOutput) -> str | msgspec.Raw:
        if request.encoding_format == "base64":
            return base64.b64encode(output.data.astype(dtype).tobytes()).decode()
        # One at a time, since Python's floats take eight times the vectors' memory.
        return msgspec.Raw(msgspec.json.encode(output.embedding))

    def results(outputs: list[PoolingOutput]) -> Json:
        items = enumerate(map(encode, outputs))
        return {"data": [{"index": i, "object": "embedding", "embedding": e} for i, e in items]}

    return await _answer_inputs(service, request, service.llm.embed, "embd", results)


async def answer_classify(service: Service, request: ClassifyRequest) -> BodyBuilder:
    def results(outputs: list[PoolingOutput]) -> Json:
        data = [
            {"index": i, "label": each.label, "probs": each.probs, "num_classes": len(each.data)}
            for i, each in enumerate(outputs)
        ]
        return {"data": data}

    return await _answer_inputs(service, request, service.llm.classify, "classify", results)


async def answer_score(service: Service, request: ScoreRequest) -> BodyBuilder:
    def results(outputs: list[PoolingOutput]) -> Json:
        items = enumerate(outputs)
        return {"data": [{"index": i, "object": "score", "score": e.score} for i, e in items]}

    pairs = (request.queries, request.documents)
    return await _answer_pairs(service, request, *pairs, "score", results)


async def answer_rerank(service: Service, request: RerankRequest) -> BodyBuilder:
    def result(index: int, output: PoolingOutput) -> Json:
        shown = {"document": {"text": request.documents[index]}} if request.return_documents else {}
        return {"index": index, **shown, "relevance_score": output.score}

    def results(outputs: list[PoolingOutput]) -> Json:
        ranked = sorted(enumerate(outputs), key=lambda item: -item[1].score)
        return {"results": [result(*item) for item in ranked[: request.top_n or None]]}

    pairs = ([request.query], request.documents)
    return await _answer_pairs(service, request, *pairs, "rerank", results)


async def _answer_inputs(
    service: Service,
    request: ClassifyRequest,
    task: Callable[..., PoolingJob],
    prefix: str,
    results: Results,
) -> BodyBuilder:
    model, chat, given = service.resolve_model(request.model), request.conversation(), request.input
    if (given is None) != bool(request.messages):
        raise InvalidRequestError("Send either input or messages.", "input")
    if request.messages and not service.llm.chat_template:
        raise InvalidRequestError("This model has no chat template. Send input.", "messages")
    if given == []:
        raise InvalidRequestError("input is empty. Send at least one text.", "input")
    several = isinstance(given, list) and not isinstance(given[0], int)
    inputs: Any = given if several else [given or ""]

    def prepare() -> PoolingJob:
        prompts = [chat.render(service.llm)] if request.messages else inputs
        return task(prompts, request.params(), priority=request.priority)

    size = sum(map(len, inputs)) + chat.size
    pooled = await service.start_pooling("input", len(inputs), prepare, size)
    return PoolingBuilder(pooled, model, prefix, results)


async def _answer_pairs(
    service: Service,
    request: PoolingRequest,
    queries: list[str],
    documents: list[str],
    prefix: str,
    results: Results,
) -> BodyBuilder:
    model, repeats = service.resolve_model(request.model), len(documents) // len(queries)
    size = repeats * sum(map(len, queries)) + sum(map(len, documents))
    prepare = partial(
        service.llm.score, queries, documents, request.params(), priority=request.priority
    )
    pooled = await service.start_pooling("documents", len(documents), prepare, size)
    return PoolingBuilder(pooled, model, prefix, results)
