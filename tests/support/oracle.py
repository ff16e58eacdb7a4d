"""What transformers says, and what Core says, about the same tokens."""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM

from core import LLM, SamplingParams

PROSE = topics["execmodel"] + topics["exceptions"]
"""English from Python's own manual, which every machine has."""


def tiny(folder, **settings):
    defaults = {"skip_tokenizer_init": True, "log_level": "warning", "max_num_seqs": 16}
    return LLM(folder, **defaults | settings)


def reference_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@torch.no_grad()
def all_logprobs(model, tokens):
    return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def expected_logprobs(model, tokens):
    """Of every token but the first."""
    return all_logprobs(model, tokens)[:-1].gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


def scored(output):
    """The logprobs of an output's prompt, after its first token, and then of its first choice."""
    choice = output.outputs[0]
    tokens = output.prompt_token_ids[1:] + choice.token_ids
    positions = output.prompt_logprobs[1:] + (choice.logprobs or [])
    return torch.tensor([p[token].logprob for token, p in zip(tokens, positions, strict=True)])


def errors(llm, model, prompt, decode=0):
    """Absolute logprob differences, through the prompt and `decode` sampled tokens."""
    params = SamplingParams(
        max_tokens=decode, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    (output,) = llm.generate(prompt, params)
    tokens = output.prompt_token_ids + output.outputs[0].token_ids
    assert len(tokens) == len(prompt) + decode
    return (scored(output) - expected_logprobs(model, tokens)).abs()


def assert_no_leak(llm):
    scheduler = llm._engine.scheduler
    assert not scheduler.busy
    assert scheduler.cache.pool.free == scheduler.cache.pool.size
