"""Checks a platform's memory and stream, and a model's answers on it."""

from contextlib import closing
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from core.engine.meta_model import open_platform
from core.platforms import Platform
from core.plugins.configuration import configure
from core.testing.checkpoints import write_checkpoint
from core.testing.models import DEFAULTS, Comparison, compare
from core.testing.oracle import reference_model

_FP32_BOUND = 0.002  # on the largest difference in logprobs
_16_BIT_BOUND = 0.15  # on the mean difference
_LENGTHS = (140, 6)
_SMALL = {"max_num_seqs": 2, "num_gpu_blocks_override": 64}


def check_platform(name: str, **settings: Any) -> None:
    """Assert that an installed platform opens, and serves a small Llama as transformers does.

    It checks the platform's memory and stream, and then the model in fp32 and in the platform's own
    precision. No kernel may fail its trial. `settings` are `core.LLM`'s, such as `emulate`.
    """
    settings = DEFAULTS | _SMALL | settings | {"platform": name}
    platform = open_platform(*configure(**settings))
    if fault := _basic_fault(platform, name) or _stream_fault(platform):
        raise AssertionError(f"{type(platform).__qualname__}.{fault}.")

    with TemporaryDirectory() as temporary:
        folder = write_checkpoint(temporary, "llama", torch.bfloat16)
        reference = reference_model(folder)

        def run(**changes: Any) -> Comparison:
            return compare(folder, reference, *_LENGTHS, settings | changes)

        exact = run()
        if fault := exact.fault(_FP32_BOUND):
            if not exact.largest <= _FP32_BOUND and run(enforce_eager=True).largest <= _FP32_BOUND:
                fault += " With enforce_eager=True it is right, so the capturer is at fault."
            raise AssertionError(f"The {name} platform, on a Llama in fp32: {fault}")
        own = run(dtype="auto")
    if not (mean := own.errors.mean().item()) <= _16_BIT_BOUND:
        own.warnings.append(
            f"Logprobs differ from transformers' by {mean:.2g} on average, where "
            f"{_16_BIT_BOUND} is allowed, though fp32 is right."
        )
    if own.warnings:
        raise AssertionError(f"The {name} platform, with --dtype auto: {' '.join(own.warnings)}")


def _basic_fault(platform: Platform, name: str) -> str | None:
    if platform.name != name:
        return f"name is {platform.name!r}, and must be {name!r} for its kernels to be chosen"
    memory = platform.memory()
    if not 0 < memory.available <= memory.total:
        return f"memory gave {memory}, where some of the total should be available"
    if not 0 < (cache := platform.default_cache_bytes(memory.available)) <= memory.available:
        return f"default_cache_bytes takes {cache} of {memory.available} spare bytes"
    zeros = platform.zeros((3, 5), torch.float16)
    wanted = ((3, 5), torch.float16, platform.device.type)
    if (zeros.shape, zeros.dtype, zeros.device.type) != wanted:
        return f"zeros gave {zeros.dtype} {list(zeros.shape)} on {zeros.device}, for float16 [3, 5]"
    return "zeros gave memory that is not zero" if zeros.any() else None


def _stream_fault(platform: Platform) -> str | None:
    total = platform.zeros((1,), torch.int32)
    with closing(platform.stream()) as stream:

        def work() -> dict[str, torch.Tensor]:
            return {"total": total.add_(stream.upload(np.ones(1, np.int32))).clone()}

        queued = [stream.submit(work) for _ in range(2)]
        results = [each.result()["total"] for each in reversed(queued)][::-1]
    if not all(result.is_cpu for result in results):
        return "stream gave results on the device, and they must be on the host"
    if [result.item() for result in results] != [1, 2]:
        return "stream does not run its work in the order in which it was submitted"
    return None
