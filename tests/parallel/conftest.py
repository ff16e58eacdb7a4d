import pytest

from core.testing.checkpoints import seeded_model
from tests.support import checkpoints
from tests.support import deepseek_v4 as v4
from tests.support import quantized as q
from tests.support.deepseek_v4_mtp import V4MTP
from tests.support.families import DEEPSEEK, V2_LITE
from tests.support.mtp import DeepseekMTP


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Writes each model when it is first asked for."""

    def quantized(config, encoder, model_type, **changes):
        def write(folder):
            plain = checkpoints.write(folder / "plain", model_type, **changes)
            return q.convert(plain, folder, config, lambda _: encoder)[0]

        return write

    awkward = {"intermediate_size": 10944, "moe_intermediate_size": 1408, "n_routed_experts": 4}
    awkward |= {"n_group": 1, "topk_group": 1, "num_attention_heads": 16, "num_key_value_heads": 16}
    writers = {
        "deepseek-fp8": quantized(
            q.BLOCK_FP8, q.block_fp8, "deepseek_v3", **DEEPSEEK | {"moe_intermediate_size": 320}
        ),
        "deepseek-mxfp4": quantized(q.QUARK_MXFP4, q.mxfp4(), "deepseek_v3", **DEEPSEEK),
        "v2-lite-fp8": quantized(q.BLOCK_FP8, q.block_fp8, "deepseek_v2", **V2_LITE | awkward),
        "v2-lite-mxfp4": quantized(q.QUARK_MXFP4, q.mxfp4(), "deepseek_v2", **V2_LITE | awkward),
        "mtp": lambda folder: DeepseekMTP(folder).folder,
        "v4-mtp": lambda folder: V4MTP(folder).folder,
        "v4-published": lambda folder: v4.publish(
            folder,
            seeded_model("deepseek_v4", v4.WIDE, v4.DISTRIBUTIONS, 1 / 16).state_dict(),
            v4.WIDE,
            "fp4",
        ),
        "odd-heads": lambda folder: checkpoints.write(
            folder, "llama", num_attention_heads=6, num_key_value_heads=3
        ),
    }
    written = {}

    def get(name):
        if name not in written:
            write = writers.get(name, lambda folder: checkpoints.write_family(folder, name))
            written[name] = write(tmp_path_factory.mktemp(name))
        return written[name]

    return get
