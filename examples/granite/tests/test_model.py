import pytest
from core.testing import check_model, write_checkpoint

from granite import model

MODEL = model.GraniteForCausalLM
# What transformers writes and runs. Keep every key that matters away from its neutral value.
MODEL_TYPE = "granite"
CONFIG = {
    "attention_bias": True,
    "mlp_bias": True,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.05,
    "logits_scaling": 2.0,
}


def check(folder, **settings):
    check_model(folder, served_by=MODEL, **settings)


@pytest.mark.parametrize("tied", [False, True])
def test_it_matches_transformers(tmp_path, tied):
    check(write_checkpoint(tmp_path, MODEL_TYPE, tie_word_embeddings=tied, **CONFIG))


@pytest.mark.parametrize("cut", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_it_matches_on_two_ranks(tmp_path, cut):
    check(write_checkpoint(tmp_path, MODEL_TYPE, **CONFIG), platform="reference", **{cut: 2})
