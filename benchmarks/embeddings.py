"""Core's /v1/embeddings and /v1/rerank over HTTP, against sentence-transformers in this process.

    python benchmarks/embeddings.py

Both run in fp32 on the same texts, in turns. sentence-transformers gets all the texts in one call,
so that it can sort them by length and pad little, and runs at each of several batch sizes. Core
gets them unsorted, a few to a request, and its time includes the client's.
"""

import argparse
import base64
import http.client
import json
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer
from servers import serve_core

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How does a class inherit the methods of its base?"


def mixed_texts(count: int) -> list[str]:
    """Passages of Python's reference manual, of 4 to 180 words, evenly on a log scale."""
    words, generator = " ".join(topics.values()).split(), random.Random(0)
    words = [word for word in words if word.rstrip(".,").isalpha()]
    starts = generator.sample(range(len(words) - 200), count)
    return [" ".join(words[at : at + round(4 * 45 ** generator.random())]) for at in starts]


def post(port: int, path: str, body: dict[str, Any]) -> Any:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    body = body | {"truncate_prompt_tokens": -1}
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    answer = json.load(connection.getresponse())
    connection.close()
    if "error" in answer:
        raise SystemExit(answer["error"]["message"])
    return answer


def embed(port: int, texts: list[str]) -> list[Any]:
    """In base64, as OpenAI's client asks."""
    data = post(port, "/v1/embeddings", {"input": texts, "encoding_format": "base64"})["data"]
    return [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in data]


def rerank(port: int, texts: list[str]) -> list[Any]:
    results = post(port, "/v1/rerank", {"query": QUERY, "documents": texts})["results"]
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


def over_http(
    send: Callable[[list[str]], list[Any]], size: int, clients: int, texts: list[str]
) -> Any:
    with ThreadPoolExecutor(clients) as threads:
        answers = threads.map(send, (texts[at : at + size] for at in range(0, len(texts), size)))
        return np.array([each for answer in answers for each in answer])


def compare(model: str, send: Any, rival: Callable[..., Any], args: argparse.Namespace) -> None:
    texts = mixed_texts(args.texts)
    with serve_core([model, "--no-access-log"], warm=False) as server:
        runs = {
            f"sentence-transformers, batches of {size}": partial(rival, batch_size=size)
            for size in args.batch_sizes
        }
        rivals = list(runs)
        for size, clients in ((32, 4), (1, 16)):
            call = partial(over_http, partial(send, server.port), size, clients)
            runs[f"Core, {size} to a request, {clients} at once"] = call
        seconds: dict[str, list[float]] = {name: [] for name in runs}
        results = {name: run(texts[:32]) for name, run in runs.items()}  # to warm up
        for _ in range(args.rounds):
            for name, run in runs.items():
                began = time.perf_counter()
                results[name] = run(texts)
                seconds[name].append(time.perf_counter() - began)
    speeds = {name: len(texts) / statistics.median(each) for name, each in seconds.items()}
    best = max(rivals, key=speeds.__getitem__)
    print(f"{model}: {len(texts)} texts, the median of {args.rounds} rounds")
    for name, speed in speeds.items():
        spread = f"{len(texts) / max(seconds[name]):.0f} to {len(texts) / min(seconds[name]):.0f}"
        difference = np.abs(results[name] - results[best]).max()
        print(
            f"  {name:<40}{speed:6.0f} texts/s ({spread})  {speed / speeds[best]:.2f}x  "
            f"differs by {difference:.1e}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--only", choices=["embed", "rerank"])
    args = parser.parse_args()
    if args.only != "rerank":
        compare(EMBEDDER, embed, SentenceTransformer(EMBEDDER, device="cpu").encode, args)
    if args.only != "embed":
        scorer = CrossEncoder(RERANKER, device="cpu")

        def predict(texts: list[str], batch_size: int) -> Any:
            return scorer.predict([(QUERY, text) for text in texts], batch_size=batch_size)

        compare(RERANKER, rerank, predict, args)


if __name__ == "__main__":
    main()
