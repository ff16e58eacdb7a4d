"""Runs a kernel beside its op's reference."""

from pkgutil import resolve_name
from typing import Any

import torch

from core.ops import Op, Samples, Spec


def mismatch(op: Op, spec: Spec, load: str, repack: str | None, device: torch.device) -> str | None:
    """How the kernel at `load` differs from the reference on the op's samples, or None."""

    def results(implementation: Any, repack: Any) -> list[torch.Tensor]:
        subject = implementation(spec) if op.stateful else implementation
        cases = op.trial(subject, spec, Samples(spec, device, repack))
        return [t.cpu() for case in cases for t in (case if isinstance(case, tuple) else (case,))]

    with torch.no_grad():
        actual = results(resolve_name(load), resolve_name(repack) if repack else None)
        expected = results(op.reference, None)
    if len(actual) != len(expected):
        return f"gave {len(actual)} results where the reference gave {len(expected)}"
    for got, want in zip(actual, expected, strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"gave {got.dtype} {list(got.shape)} for {want.dtype} {list(want.shape)}"
        if not want.numel():
            continue
        allowed = 0.0
        if want.is_floating_point():
            share = max(op.tolerance, 2 * torch.finfo(want.dtype).eps)
            allowed = share * want.abs().max().item()
        error = (got.double() - want.double()).abs().max().item()
        if not error <= allowed:  # so that NaN fails
            return (
                f"differs from the reference by {error:.2g}, where {allowed:.2g} is allowed, "
                f"in a result shaped {list(want.shape)}"
            )
    return None
