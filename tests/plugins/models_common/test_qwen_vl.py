"""The decoders of Qwen's vision-language models, against transformers' whole models on text."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from core.testing import check_model
from tests.support import quantized as q
from tests.support.families import LIMIT

TEXT = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 4, 4]},
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("model_type", "text", "vision"),
    [
        pytest.param("qwen2_vl", {}, {"embed_dim": 16}, marks=pytest.mark.full),
        ("qwen2_5_vl", {}, {"out_hidden_size": 96}),
        pytest.param("qwen3_vl", {"head_dim": 24}, {"out_hidden_size": 96}, marks=pytest.mark.full),
        ("qwen3_vl_moe", EXPERTS, {"out_hidden_size": 96}),
    ],
)
def test_multimodal_rope_on_text_is_plain_rope(tmp_path, model_type, text, vision):
    config = AutoConfig.for_model(
        model_type, text_config=TEXT | text, vision_config=VISION | vision
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    for name, tensor in model.state_dict().items():
        tensor.normal_(name.endswith("norm.weight"), 0.15)
    model.save_pretrained(tmp_path)
    as_on_the_hub = {  # which stores experts as [experts, inputs, outputs]
        name: tensor.mT if ".experts." in name else tensor
        for name, tensor in model.state_dict().items()
    }
    if text is EXPERTS:
        q.rewrite(tmp_path, tmp_path, as_on_the_hub)
    model.config.vocab_size = TEXT["vocab_size"]
    check_model(tmp_path, reference=model, prompt_tokens=70, new_tokens=6, tolerance=LIMIT)
