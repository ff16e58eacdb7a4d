"""Every family against transformers, through chunked prefill and decode."""

import pytest
import torch
from transformers import AutoTokenizer

from core import LLM
from core.testing import check_model
from tests.support import checkpoints, hub
from tests.support.families import FAMILIES, LIMIT
from tests.support.oracle import PROSE, errors, reference_model, tiny

full = pytest.mark.full
# Between them, these reach the reference of every op that a model uses.
ON_REFERENCE = ("gpt2", "deepseek-v3.2", "gpt-oss", "qwen3.5", "nemotron3")


@pytest.mark.parametrize(
    ("family", "platform"),
    [
        *((family, "cpu") for family in FAMILIES),
        *(pytest.param(f, "reference", marks=[full] * (f not in ON_REFERENCE)) for f in FAMILIES),
    ],
)
def test_small_checkpoints(caplog, family, platform):
    folder, oracle = hub.saved(family), hub.oracle(family)
    error = check_model(folder, reference=oracle, platform=platform, tolerance=LIMIT)
    print(f"{family}: {error:.1e}")
    assert not [record for record in caplog.records if record.name.startswith("core")]


@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.parametrize(("dtype", "limit"), [("float16", 0.006), ("bfloat16", 0.045)])
def test_sixteen_bit_dtypes(tmp_path, platform, dtype, limit):
    folder = checkpoints.write(tmp_path, "llama", getattr(torch, dtype))
    llm = tiny(folder, platform=platform, dtype=dtype)
    differences = errors(llm, reference_model(folder), checkpoints.random_tokens(100), decode=5)
    print(f"{dtype}: mean {differences.mean():.1e}")
    assert 0 < differences.mean() < limit


def test_a_real_model_with_the_default_settings():
    tokens = AutoTokenizer.from_pretrained(checkpoints.SMOL)(PROSE[:1000])["input_ids"][:128]
    with tiny(checkpoints.SMOL) as llm:
        error = errors(llm, reference_model(checkpoints.SMOL), tokens).mean().item()
    print(f"mean {error:.1e}")
    assert error < 0.003


@full
@pytest.mark.parametrize("name", [checkpoints.SMOL, "gpt2"])
def test_real_models_over_a_thousand_tokens(name):
    model = reference_model(name)
    tokens = AutoTokenizer.from_pretrained(name)(PROSE)["input_ids"][:1001]
    assert len(tokens) == 1001
    with LLM(name, dtype="float32") as llm:
        exact = errors(llm, model, tokens).max().item()
    with LLM(name) as llm:
        default = errors(llm, model, tokens).mean().item()
    print(f"{name}: float32 max {exact:.1e}, default mean {default:.1e}")
    assert exact < 0.002
    assert default < 0.003
