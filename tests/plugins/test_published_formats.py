"""Each published layout of both format wheels, against transformers on the dequantised weights."""

import json
import re
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from core import LLM
from core.cli import main
from core.testing import check_format, check_model
from core.weights import Weight
from tests.configs import config_folder
from tests.support import checkpoints
from tests.support import quantized as q
from tests.support.families import FAMILIES
from tests.support.oracle import PROSE, errors, reference_model, tiny
from tests.support.published import LAYOUTS

PROMPT = checkpoints.random_tokens(40)
SHORT = {"prompt_tokens": 40, "new_tokens": 2}
EXPERTS = [name for name in LAYOUTS if name != "modelopt-blocks"]


def layouts(*quick, among=LAYOUTS):
    cases = [pytest.param(name, marks=[pytest.mark.full] * (name not in quick)) for name in among]
    return pytest.mark.parametrize("layout", cases)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Its widths are not multiples of 64, so larger groups are cropped. Heads are 40 wide."""
    shape = {"hidden_size": 160, "intermediate_size": 288, "num_hidden_layers": 1}
    return checkpoints.write(tmp_path_factory.mktemp("dense"), "llama", torch.bfloat16, **shape)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    model_type, config = FAMILIES["qwen3-moe"]
    shape = {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 160}
    shape |= {"num_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    return checkpoints.write(tmp_path_factory.mktemp("moe"), model_type, **config | shape)


@layouts(*LAYOUTS)
def test_it_decodes_to_the_same_weights_whole_and_sharded(dense, tmp_path, layout):
    quantized, dequantized = q.convert(dense, tmp_path, *LAYOUTS[layout])
    # A global scale that is stored as a divisor may differ in its last bit.
    rounding = 2e-7 if "nvfp4" in layout or "mixed" in layout else 0
    check_format(quantized, original=dequantized, tolerance=rounding)


@layouts("modelopt-mixed", "awq", "w8a8", "fp8-and-w4a16")
def test_a_dense_model(dense, tmp_path, caplog, layout):
    quantized, dequantized = q.convert(dense, tmp_path, *LAYOUTS[layout])
    check_model(quantized, reference=dequantized, **SHORT)
    assert "no use for" not in caplog.text


@layouts("nvfp4", "gptq-desc-act", among=EXPERTS)
def test_experts(mixture, tmp_path, layout):
    quantized, dequantized = q.convert(mixture, tmp_path, *LAYOUTS[layout])
    check_model(quantized, reference=dequantized, **SHORT)


@pytest.mark.full
@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        *((each, {}) for each in ("modelopt-nvfp4", "awq", "gptq-desc-act", "w8a8")),
        ("w4a16", {"enable_expert_parallel": True}),
    ],
    ids=str,
)
def test_two_ranks(mixture, tmp_path, layout, settings):
    quantized, dequantized = q.convert(mixture, tmp_path, *LAYOUTS[layout])
    exact = {"dtype": "float32", "kv_cache_dtype": "float32"}
    with tiny(quantized, tensor_parallel_size=2, **exact | settings) as llm:
        assert errors(llm, reference_model(dequantized), PROMPT, decode=2).max() < 2e-4


def planned_bytes(capsys, folder, *flags):
    main(["plan", str(folder), "--json", *flags])
    return json.loads(capsys.readouterr().out)["weight_bytes_per_device"]


@layouts("modelopt-mixed", "gptq-dynamic", among=[n for n in LAYOUTS if n != "w4a16-act-order"])
def test_the_config_alone_gives_the_size_of_the_real_weights(dense, tmp_path, capsys, layout):
    quantized, _ = q.convert(dense, tmp_path, *LAYOUTS[layout])
    real, dummy = (planned_bytes(capsys, quantized, "--load-format", f) for f in ("auto", "dummy"))
    assert real == dummy < planned_bytes(capsys, dense)


NVFP4, FP8, INT4 = 4 + 8 / 16, 8, 4 + 20 / 128
REAL = {  # bits a weight, for the parameters whose names match; the first pattern wins
    "qwen3-235b-a22b-nvfp4": {"_proj": NVFP4},
    "gemma-4-31b-nvfp4": {r"mlp\.\w+_proj": NVFP4},
    "qwen3.6-35b-a3b-nvfp4": {r"mlp.*_proj|lm_head": NVFP4, r"_proj(?!_[ab]\.)": FP8},
    "llama-3.1-8b-awq": {"_proj": INT4},
    "llama-3.1-8b-gptq": {"_proj": INT4},
}


@pytest.mark.parametrize(
    "model", [pytest.param(m, marks=[pytest.mark.full] * ("awq" not in m)) for m in REAL]
)
def test_a_real_config_plans_at_the_size_of_its_files(capsys, model):
    """The size is that of transformers' parameters, at the bits that the format's tensors take."""
    folder, size = config_folder(model), 0
    config = AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).named_parameters()
    for name, parameter in parameters:
        bits = (bits for pattern, bits in REAL[model].items() if re.search(pattern, name))
        size += parameter.numel() * next(bits, 16) / 8
    flags = ("--platform=auto", "--gpu=mi355x", "--max-model-len=1024")
    planned = planned_bytes(capsys, folder, *flags)
    print(f"{model}: {planned / 1e9:.2f} GB planned, {size / 1e9:.2f} GB stored")
    assert planned == pytest.approx(size, rel=0.01)


def resident_bytes(llm):
    """The bytes of every matrix, as its kernel holds it."""
    tensors = {}
    for layer in llm._engine.model_runner.graph_runner.model.modules():
        held = [getattr(layer, "weight", None), *(each[1] for each in getattr(layer, "pieces", ()))]
        fields = (v for each in held if isinstance(each, Weight) for v in vars(each).values())
        tensors |= {t.data_ptr(): t.nbytes for t in fields if isinstance(t, torch.Tensor)}
    return sum(tensors.values())


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_smollm2(tmp_path, layout):
    source = Path(snapshot_download(checkpoints.SMOL, allow_patterns=["*.json", "*.safetensors"]))
    quantized, dequantized = q.convert(source, tmp_path, *LAYOUTS[layout])
    tokens = AutoTokenizer.from_pretrained(checkpoints.SMOL)(PROSE)["input_ids"][:128]
    with LLM(quantized, skip_tokenizer_init=True, dtype="float32", max_model_len=256) as llm:
        error = errors(llm, reference_model(dequantized), tokens, decode=2).mean()
        share = resident_bytes(llm) / (quantized / "model.safetensors").stat().st_size
    print(f"{layout}: mean error {error:.1e}, resident {share:.3f} of the file")
    assert error < 0.02
    least = 0.6 if layout == "w4a8" else 0.9  # whose file spends a byte on each 4-bit code
    assert least < share < 1.1
