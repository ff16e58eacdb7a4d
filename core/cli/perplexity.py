"""`core eval perplexity`."""

import math

from core import LLM, SamplingParams
from core.errors import StartupError
from core.plugins import Registry
from core.settings import EngineSettings
from core.settings.evaluation import PerplexitySettings
from core.settings.text import read_text


def run(settings: PerplexitySettings, registry: Registry) -> int:
    text = read_text(settings.text)
    if not text.strip():
        raise StartupError(f"{settings.text} is empty. Give --text a file of prose.")
    with LLM(**settings.model_dump(include=set(EngineSettings.model_fields))) as llm:
        if (tokenizer := llm.get_tokenizer()) is None:
            raise StartupError("Perplexity needs a tokenizer. Name one with --tokenizer.")
        # Each window begins as a prompt would: with BOS, for a model that expects it.
        bos = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)[: settings.limit]
        size = min(settings.window, llm.max_model_len) - len(bos)
        windows = [bos + tokens[start : start + size] for start in range(0, len(tokens), size)]
        outputs = llm.generate(windows, SamplingParams(max_tokens=0, prompt_logprobs=0))

    logprobs = [
        position[token].logprob
        for output in outputs
        for token, position in zip(
            output.prompt_token_ids, output.prompt_logprobs or (), strict=True
        )
        if position
    ]
    if not logprobs:
        raise StartupError(f"{settings.text} is a single token, so there is nothing to predict.")
    perplexity = math.exp(min(-math.fsum(logprobs) / len(logprobs), 700))
    print(
        f"perplexity {perplexity:.4f} over {len(logprobs)} tokens, in windows of {size + len(bos)}"
    )
    return 0
