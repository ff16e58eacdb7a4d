import pytest

from tests.lora.adapters import ATTENTION, DENSE, no_adapter, write_adapter
from tests.support.oracle import tiny

CONFIGS = {
    "dense": {"r": 16, "target_modules": DENSE},
    "rslora": {"r": 5, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    "patterns": {
        "target_modules": [*ATTENTION, "up_proj"],
        "rank_pattern": {"k_proj": 3, r"layers\.1\.self_attn\.q_proj": 12},
        "alpha_pattern": {r"^model\.layers\.0\.mlp\.up_proj": 40, "o_proj": 5, "proj": 99},
    },
    "vocabulary": {"target_modules": ["embed_tokens", "lm_head", "down_proj"]},
}


@pytest.fixture(scope="session")
def adapters(tiny_llama, tmp_path_factory):
    """Four adapters of the tiny Llama, and then none."""
    folder = tmp_path_factory.mktemp("adapters")
    written = [
        write_adapter(tiny_llama, folder / name, seed, **config)
        for seed, (name, config) in enumerate(CONFIGS.items())
    ]
    return [*written, no_adapter(tiny_llama)]


@pytest.fixture(scope="package")
def llm(tiny_llama):
    with tiny(tiny_llama, dtype="float32", enable_lora=True, max_loras=4) as engine:
        yield engine
