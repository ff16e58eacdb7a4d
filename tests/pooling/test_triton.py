"""Pooling models on the Triton kernels: interpreted, emulated and compiled. None runs on a GPU."""

import json
from typing import get_args

import pytest

from core import ops
from core.settings.pooling import PoolingMode
from core.testing import check_kernel
from tests.plugins.triton_kernels.test_compiled import report
from tests.pooling.test_models import FULL, QUERY, TEXTS, assert_close, scores, start, vectors

TARGETS = ["gfx942", pytest.param("gfx950", marks=FULL), pytest.param("sm_90", marks=FULL)]
BGE_M3 = {
    "architectures": ["XLMRobertaModel"],
    "model_type": "xlm-roberta",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "max_position_embeddings": 8194,
    "type_vocab_size": 1,
    "vocab_size": 250002,
}
MINILM = {
    "architectures": ["BertForSequenceClassification"],
    "model_type": "bert",
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_attention_heads": 12,
}


@FULL
@pytest.mark.parametrize(
    ("target", "spec"),
    [
        ("gfx942", ("bfloat16", 2, 1, 24)),
        ("gfx950", ("float16", 2, 2, 64)),
        ("sm_90", ("float32", 2, 1, 128)),
    ],
)
def test_two_way_attention(target, spec):
    check_kernel(ops.encoder_attention, ops.EncoderAttentionSpec(*spec), "triton", emulate=target)


@pytest.mark.parametrize("mode", get_args(PoolingMode))
def test_pooling(mode):
    check_kernel(ops.pool_tokens, ops.PoolSpec("float16", 150, mode), "triton", emulate="sm_90")


def emulated(folder, target, monkeypatch, **settings):
    monkeypatch.delenv("CORE_PLATFORM")
    limits = {"max_num_seqs": 3, "max_model_len": 32, "max_num_batched_tokens": 32}
    return start(folder, emulate=target, strict_kernels=True, **limits | settings)


@pytest.mark.parametrize("target", TARGETS)
def test_a_cross_encoder_in_captured_steps(cross_encoder, target, monkeypatch, caplog):
    (folder, oracle), documents = cross_encoder, [TEXTS[0], TEXTS[2], TEXTS[4], TEXTS[5]]
    with emulated(folder, target, monkeypatch, dtype="auto") as llm:
        expected = oracle.predict([(QUERY, text) for text in documents])
        assert_close(scores(llm.score(QUERY, documents)), expected, 5e-3)
    assert "cannot be captured" not in caplog.text


@FULL
@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
@pytest.mark.parametrize("model", ["projected", "decoder"])
def test_an_embedding_model(request, model, target, monkeypatch):
    (folder, oracle), inputs = request.getfixturevalue(model), ["a", TEXTS[2], TEXTS[4], TEXTS[5]]
    with emulated(folder, target, monkeypatch) as llm:
        assert_close(vectors(llm.embed(inputs)), oracle.encode(inputs))


@FULL
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_90"])
@pytest.mark.parametrize(
    ("config", "mode"), [(BGE_M3, "MEAN"), (MINILM, "CLS")], ids=["m3", "mini"]
)
def test_real_sizes_compile(tmp_path, config, mode, target):
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = f'--target {target} --strict-kernels --pooler-config {{"pooling_type":"{mode}"}}'
    rows, _ = report(tmp_path, flags, overrides={"num_hidden_layers": 1})
    ours = {row["kernel"]: row for row in rows if row["op"] in ("encoder_attention", "pool_tokens")}
    assert [row["spills"] for row in ours.values()] == ["0", "0"]
    assert ours["attend_both_ways"]["matrix"] != "-"
    assert ours["attend_both_ways"]["loads"] == "128"
