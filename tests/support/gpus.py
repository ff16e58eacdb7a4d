"""GPU platforms without a GPU."""

import torch

from core.engine.meta_model import open_platform
from core.layers.compressed import _Storage
from core.ops import Site
from core.plugins import Registry
from core.settings import EngineSettings
from tests.support import checkpoints
from tests.support import quantized as q
from tests.support.families import FAMILIES

TARGETS = ["gfx90a", "gfx942", "gfx950", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100"]


def emulating(target):
    return {"platform": "rocm" if target.startswith("gfx") else "cuda", "emulate": target}


def emulated(target, **settings):
    return open_platform(EngineSettings(**emulating(target), **settings), Registry.discover())


def shorten_attention_trials(monkeypatch):
    """Prompts, drafts and decodes with and without split keys, in a fraction of the usual time."""
    steps = [{2: 3, 0: 135, 1: 1}, {0: 2, 1: 1}, {0: 1}]
    monkeypatch.setattr("core.attention.trial._schedule", lambda *_: ([0, 0, 0], steps))


def triton_kernel(op):
    return next(k for k in Registry.discover().kernels if k.name == f"{op.name}=triton")


def write_model(folder, family, weights):
    """Returns the checkpoint, its dequantised twin, and the settings that go with its weights."""
    model_type, changes = FAMILIES[family]
    wide = {"hidden_size": 128, "intermediate_size": 256} if model_type == "llama" else {}
    plain = checkpoints.write(folder / "plain", model_type, torch.bfloat16, **changes | wide)
    if weights == "16-bit":
        return plain, plain, {}
    if weights == "block-fp8":
        return *q.convert(plain, folder, q.BLOCK_FP8, lambda _: q.block_fp8), {
            "kv_cache_dtype": "fp8"
        }
    four_bit = q.QUARK_FP4 | {"input_tensors": {"dtype": "fp4"}}
    config = q.QUARK_MXFP4 | {"global_quant_config": four_bit}
    return *q.convert(plain, folder, config, lambda _: q.mxfp4()), {}


def providers(llm):
    """The modules that serve the sites of a model's layers."""
    modules = llm._engine.model_runner.graph_runner.model.modules()
    values = [value for module in modules for value in vars(module).values()]
    values += [each for value in values if isinstance(value, list) for each in value]
    bound = [each for each in values if isinstance(each, Site) and hasattr(each, "run")]
    bound = [site for site in bound if not isinstance(site.run, _Storage)]  # which computes nothing
    return {(site.op.name, site.implementation.__module__.partition(".")[0]) for site in bound}
