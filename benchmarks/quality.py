"""Measures perplexity, on the same tokens for every engine."""

import math
import re
from collections.abc import Callable
from pydoc_data.topics import topics

from load import call
from servers import Server

WINDOW = 1024


def text_windows(model: str, tokens: int) -> list[list[int]]:
    """The first tokens of some chapters of Python's manual, which every installation has."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    text = topics["execmodel"] + topics["exceptions"] + topics["types"]
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if len(ids) < tokens:
        raise SystemExit(f"The text has only {len(ids)} tokens. Ask for fewer.")
    # Each window begins as a prompt would: with BOS, for a model that expects it.
    bos = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
    return [bos + ids[at : min(at + WINDOW, tokens)] for at in range(0, tokens, WINDOW)]


def perplexity(score: Callable[[list[int]], list[float]], windows: list[list[int]]) -> float:
    logprobs = [each for window in windows for each in score(window)]
    return math.exp(-math.fsum(logprobs) / len(logprobs))


def served_logprobs(server: Server, window: list[int]) -> list[float]:
    """The logprob of each of the window's tokens but the first."""
    model = call(server.port, "/v1/models")["data"][0]["id"]
    body = {"model": model, "prompt": window, "max_tokens": 1, "echo": True, "logprobs": 0}
    (choice,) = call(server.port, "/v1/completions", body)["choices"]
    return choice["logprobs"]["token_logprobs"][1 : len(window)]


def weight_mib(server: Server) -> float:
    """The size of Core's weights, as its log gives it."""
    size, unit = re.findall(r"Weights: (\S+) ([MG])iB", server.log)[0]
    return float(size) * (1024 if unit == "G" else 1)
