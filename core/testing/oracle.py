"""Gets logprobs for the same tokens from transformers and from Core."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from core import LLM, RequestOutput, SamplingParams


def tiny(folder: str | Path, **settings: Any) -> LLM:
    """An engine for a seeded checkpoint, which has no tokenizer."""
    defaults = {"skip_tokenizer_init": True, "log_level": "warning", "max_num_seqs": 16}
    return LLM(folder, **defaults | settings)


def reference_model(name: str | Path) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@torch.no_grad()
def all_logprobs(model: nn.Module, tokens: list[int]) -> Tensor:
    return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def expected_logprobs(model: nn.Module, tokens: list[int]) -> Tensor:
    """The logprob of every token but the first."""
    return all_logprobs(model, tokens)[:-1].gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


def scoring(new_tokens: int) -> SamplingParams:
    """Sample exactly this many tokens, and report the logprobs of these and of the prompt."""
    return SamplingParams(
        max_tokens=new_tokens, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )


def scored(output: RequestOutput) -> Tensor:
    """The logprobs of an output's prompt, after its first token, and then of its first choice."""
    choice = output.outputs[0]
    tokens = output.prompt_token_ids[1:] + choice.token_ids
    positions: list[Any] = [*(output.prompt_logprobs or [])[1:], *(choice.logprobs or [])]
    return torch.tensor([p[token].logprob for token, p in zip(tokens, positions, strict=True)])


def differences(output: RequestOutput, model: nn.Module, new_tokens: int) -> Tensor:
    """The absolute differences in logprobs, for a request made with `scoring(new_tokens)`."""
    sampled = output.outputs[0].token_ids
    if len(sampled) != new_tokens:
        raise AssertionError(f"Core gave {len(sampled)} tokens, where {new_tokens} were asked for.")
    return (scored(output) - expected_logprobs(model, output.prompt_token_ids + sampled)).abs()
