"""Runs a kernel beside its op's reference."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

import torch

from core.ops import Op, Samples, Spec
from core.parallel import Group
from core.platforms import Platform
from core.plugins.paths import configured


def mismatch(
    op: Op,
    spec: Spec,
    load: str,
    repack: str | None,
    platform: Platform,
    sizes: Sequence[int] = (),
    group: Group | None = None,
) -> str | None:
    """Return how the kernel at `load` differs from the reference in the op's trial, or None."""

    def results(implementation: Any, repack: Any) -> list[torch.Tensor]:
        subject = implementation(spec) if op.stateful else implementation
        samples = Samples(
            spec, platform, repack, sizes, group
        )  # must outlive the copies to the host
        cases = op.trial(subject, spec, samples)
        return [t.cpu() for case in cases for t in (case if isinstance(case, tuple) else (case,))]

    with torch.no_grad():
        actual = results(
            configured(load, platform.settings), resolve_name(repack) if repack else None
        )
        expected = results(op.reference, None)
    if len(actual) != len(expected):
        return f"gave {len(actual)} results where the reference gave {len(expected)}"
    faults = (difference(op, spec, *pair) for pair in zip(actual, expected, strict=True))
    return next(filter(None, faults), None)


def difference(op: Op, spec: Spec, got: torch.Tensor, want: torch.Tensor) -> str | None:
    """Return how one result differs from the reference's beyond the tolerance, or None."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"gave {got.dtype} {list(got.shape)} for {want.dtype} {list(want.shape)}"
    if not want.numel():
        return None
    tolerance, where = 0.0, f"in a result shaped {list(want.shape)}"
    if want.is_floating_point():
        tolerance = max(op.tolerance, spec.tolerance, 2 * torch.finfo(want.dtype).eps)
    errors, magnitudes = (got.double() - want.double()).abs(), want.double().abs()
    error, allowed = errors.max().item(), tolerance * magnitudes.max().item()
    if op.outliers:
        allowed = magnitudes.max().item() / 2
        if (missed := (errors > tolerance * magnitudes).double().mean().item()) > op.outliers:
            return f"differs from the reference in {missed:.0%} of the values, {where}"
    if not error <= allowed:  # so that NaN fails
        return f"differs from the reference by {error:.2g}, where {allowed:.2g} is allowed, {where}"
    return None
