"""Adapters that PEFT writes for seeded checkpoints, and PEFT's own logprobs for them."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from core import LoRARequest
from core.testing.oracle import differences, reference_model, scoring
from tests.support.checkpoints import random_tokens

LIMIT = 2e-4
"""For fp32 logprobs against PEFT's. The documented limit is ten times this."""
NEW_TOKENS = 6
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DENSE = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
MLA = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]


@dataclass
class Adapter:
    request: LoRARequest | None
    oracle: torch.nn.Module

    @property
    def folder(self):
        return Path(self.request.lora_path)


def save_adapter(model, folder, seed=0, std=0.05, **config):
    """Both factors are random, where PEFT would start one at zero."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        adapted = get_peft_model(model, LoraConfig(**{"r": 8, "lora_alpha": 16} | config))
        torch.manual_seed(seed)
        for name, parameter in adapted.named_parameters():
            if ".lora_" in name:
                parameter.data.normal_(std=std)
        adapted.save_pretrained(folder)
    return LoRARequest(Path(folder).name, seed + 1, str(folder))


def write_adapter(base, folder, seed=0, **config):
    """The oracle is what PEFT makes of the files, and not the model that wrote them."""
    request = save_adapter(reference_model(base), folder, seed, **config)
    with warnings.catch_warnings(action="ignore"):
        return Adapter(request, PeftModel.from_pretrained(reference_model(base), folder).eval())


def no_adapter(base):
    return Adapter(None, reference_model(base))


def rewrite(source, folder, tensors=lambda each: each, **config):
    """Copy an adapter, with changes to its tensors and its config."""
    folder.mkdir(exist_ok=True)
    weights, settings = "adapter_model.safetensors", "adapter_config.json"
    changed = tensors(load_file(source / weights))
    save_file({name: each.contiguous() for name, each in changed.items()}, folder / weights)
    (folder / settings).write_text(json.dumps(json.loads((source / settings).read_text()) | config))
    return LoRARequest(folder.name, 1, str(folder))


def generate(llm, adapters, length=21):
    """One batch, in which each adapter has a prompt of its own."""
    prompts = [random_tokens(length + 7 * n, seed=n) for n in range(len(adapters))]
    requests = [adapter.request for adapter in adapters]
    return llm.generate(prompts, scoring(NEW_TOKENS), lora_request=requests)


def assert_matches_peft(llm, adapters, limit=LIMIT, **options):
    """The last of `adapters` is the base model, from which every other must be far."""
    outputs = generate(llm, adapters, **options)
    for output, adapter in zip(outputs, adapters, strict=True):
        error = differences(output, adapter.oracle, NEW_TOKENS).max()
        print(f"{adapter.request and adapter.request.lora_name}: {error:.1e}")
        assert error < limit
        if adapter.request:
            assert differences(output, adapters[-1].oracle, NEW_TOKENS).max() > max(0.02, 3 * limit)
    return outputs
