"""Trained versions of seeded models, and what an engine answers with them."""

import torch

from core.testing.oracle import scoring
from tests.support.checkpoints import random_tokens
from tests.support.oracle import reference_model, scored

PROMPT = random_tokens(40)


def perturbed(model, seed=1, size=0.05):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for tensor in model.parameters():
            tensor += size * torch.randn(tensor.shape, generator=generator)
    return model


def trained(folder, seed=1):
    """transformers' model of a folder, with every parameter changed."""
    return perturbed(reference_model(folder), seed)


def answer(llm, decode=6, prompt=PROMPT):
    """The logprobs of a prefill, and of decodes, which are captured."""
    return scored(llm.generate(prompt, scoring(decode))[0]).tolist()
