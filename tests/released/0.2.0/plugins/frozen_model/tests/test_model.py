import pytest
from core.testing import check_model, write_checkpoint

from frozen_model import model

MODEL = model.FrozenModelForCausalLM
# What transformers writes and runs. Keep every key that matters away from its neutral value.
MODEL_TYPE = "llama"
CONFIG = {"attention_bias": True, "mlp_bias": True}


def check(folder, **settings):
    # A Llama checkpoint names Llama's class, so this puts ours in its place.
    overrides = {"architectures": [MODEL.__name__]}
    check_model(folder, served_by=MODEL, hf_overrides=overrides, **settings)


@pytest.mark.parametrize("tied", [False, True])
def test_it_matches_transformers(tmp_path, tied):
    check(write_checkpoint(tmp_path, MODEL_TYPE, tie_word_embeddings=tied, **CONFIG))


@pytest.mark.parametrize("cut", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_it_matches_on_two_ranks(tmp_path, cut):
    check(write_checkpoint(tmp_path, MODEL_TYPE, **CONFIG), platform="reference", **{cut: 2})
