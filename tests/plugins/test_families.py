"""Every family against transformers, through chunked prefill and decode."""

import pytest
import torch
from transformers import AutoTokenizer

from core import LLM
from core.testing import check_model
from tests.support import checkpoints
from tests.support.families import FAMILIES
from tests.support.oracle import PROSE, errors, reference_model, tiny


@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_small_checkpoints(tmp_path, caplog, family, platform):
    folder = checkpoints.write_family(tmp_path, family)
    print(f"{family}: {check_model(folder, platform=platform):.1e}")
    assert not [record for record in caplog.records if record.name.startswith("core")]


@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.parametrize(("dtype", "limit"), [("float16", 0.02), ("bfloat16", 0.15)])
def test_sixteen_bit_dtypes(tmp_path, platform, dtype, limit):
    folder = checkpoints.write(tmp_path, "llama", getattr(torch, dtype))
    llm = tiny(folder, platform=platform, dtype=dtype)
    differences = errors(llm, reference_model(folder), checkpoints.random_tokens(100), decode=5)
    assert 0 < differences.mean() < limit


@pytest.mark.parametrize("name", [checkpoints.SMOL, pytest.param("gpt2", marks=pytest.mark.full)])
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
    assert default < 0.02
