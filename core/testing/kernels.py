"""Compares a kernel or an attention backend with its op's reference."""

from typing import Any

from core.engine.meta_model import open_platform
from core.errors import suggest
from core.kernels.compare import mismatch
from core.kernels.compatibility import trial_sizes, unsupported_reason
from core.ops import Op, Spec
from core.plugins.configuration import configure


def check_kernel(op: Op, spec: Spec, provider: str, **settings: Any) -> None:
    """Assert that an installed kernel or attention backend accepts `spec`, and matches its op.

    This is the trial that it faces at start-up, run in this process. `settings` are `core.LLM`'s:
    it runs on the kernel's first platform unless they give `platform` or `emulate`.
    """
    if not isinstance(spec, op.spec):
        raise TypeError(f"{op.name} takes a {op.spec.__name__}, not a {type(spec).__name__}.")
    chosen, registry = configure(**{"log_level": "warning"} | settings)
    kernels = {kernel.provider: kernel for kernel in registry.kernels if kernel.op == op.name}
    if provider not in kernels:
        raise AssertionError(
            f"No installed plugin declares {op.name}={provider}; the providers of {op.name} are "
            f"{', '.join(kernels) or 'none'}.{suggest(provider, kernels)} Install the plugin, and "
            f"see `core plugins`.{registry.faults()}"
        )
    kernel = kernels[provider]
    if "platform" not in settings:
        where = "auto" if chosen.emulate else kernel.platforms[0]
        chosen = chosen.model_copy(update={"platform": where})
    platform = open_platform(chosen, registry)
    if reason := unsupported_reason(kernel, spec, platform):
        raise AssertionError(f"{kernel.name} would not be chosen for [{spec}]: {reason}.")
    sizes = trial_sizes(kernel, spec, platform)
    if fault := mismatch(op, spec, kernel.load, kernel.repack, platform, sizes=sizes):
        reference = f"{op.reference.__module__}:{op.reference.__qualname__}"
        raise AssertionError(
            f"{kernel.name} {fault}, for [{spec}] on {platform.target}. Compare {kernel.load} "
            f"with {reference}, on the inputs that {op.trial.__qualname__} makes."
        )
