"""The launches of a decoding layer, counted as the real model code makes them at its real size."""

from contextlib import contextmanager
from dataclasses import replace
from pkgutil import resolve_name

import pytest
import torch

from core.engine.launch_survey import trace_launches
from core.engine.meta_model import MetaModel
from core.kernels.selection import choose_kernels
from core.loading.source import describe_without_download
from core.parallel import Group
from core.parallel.layout import Groups
from core.platforms import Launch
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.settings import EngineSettings
from tests.configs import model_argument

HYBRID = "qwen3.5-35b-a3b"


@torch.no_grad()
def most_launches(model, target, ranks, **settings):
    """As `core kernels --compile` counts, with nothing compiled."""
    layers = {"num_hidden_layers": 3, "first_k_dense_replace": 1} if model != HYBRID else {}
    settings = EngineSettings(model=model_argument(model), hf_overrides=layers, **settings)
    registry, seen = Registry.discover(), []
    platform = resolve_name(choose_platform(registry, "auto", target).load).stand_in(
        settings, target
    )

    def record(kernel, grid, arguments, constants):
        seen.append(Launch(kernel.__name__, kernel.__name__, grid, None))

    platform._kernels = replace(platform._kernels, launch=record)
    platform._activate()
    platform.launches = contextmanager(lambda: (yield seen))
    source = describe_without_download(settings, registry)
    meta_model = MetaModel.build(source, platform, registry, Groups(Group(0, ranks)))
    report = trace_launches(meta_model, choose_kernels(meta_model.sites, registry, platform))
    print(report.layers)
    return max(map(sum, report.layers))


@pytest.mark.parametrize(
    ("model", "target", "ranks", "settings", "most"),
    [
        ("deepseek-r1", "gfx942", 8, {"kv_cache_dtype": "fp8"}, 20),
        ("llama-3.1-8b", "sm_90", 1, {"quantization": "fp8"}, 10),
        ("llama-3.1-8b", "gfx942", 1, {"quantization": "fp8"}, 10),
        (HYBRID, "gfx942", 1, {}, 16),
    ],
)
def test_the_launches_of_a_decoding_layer(model, target, ranks, settings, most):
    launches = most_launches(model, target, ranks, max_num_batched_tokens=2, **settings)
    assert most - 4 <= launches <= most
