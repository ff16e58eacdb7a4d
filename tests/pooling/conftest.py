import pytest
from torch import nn

from tests.pooling import checkpoints


@pytest.fixture(scope="package")
def embedder(tmp_path_factory):
    """A BERT with mean pooling and a named prompt: its folder, and its oracle."""
    folder, prompts = tmp_path_factory.mktemp("embedder"), {"query": "why and how "}
    return checkpoints.write_embedder(folder, "BertModel", "mean", prompts=prompts)


@pytest.fixture(scope="package")
def projected(tmp_path_factory):
    """An XLM-RoBERTa with two modes and two Dense modules, which does not normalise."""
    folder, dense = tmp_path_factory.mktemp("projected"), [(50, nn.Tanh()), (21, nn.GELU())]
    return checkpoints.write_embedder(folder, "XLMRobertaModel", ("max", "cls"), dense, False)


@pytest.fixture(scope="package")
def decoder(tmp_path_factory):
    """A Qwen3 that embeds by its last token, as Qwen3-Embedding does."""
    return checkpoints.write_embedder(tmp_path_factory.mktemp("qwen"), "Qwen3Model", "lasttoken")


@pytest.fixture(scope="package")
def cross_encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cross")
    return checkpoints.write_cross_encoder(folder, "BertForSequenceClassification", num_labels=1)


@pytest.fixture(scope="package")
def reranker(tmp_path_factory):
    """A Qwen3 that scores by its logits of "yes" and "no", as Qwen3-Reranker does."""
    folder, template = tmp_path_factory.mktemp("reranker"), checkpoints.RERANKER_TEMPLATE
    return checkpoints.write_cross_encoder(
        folder, "Qwen3ForCausalLM", template, save=True, tie_word_embeddings=True
    )
