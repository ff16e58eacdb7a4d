"""Checks that a weight format gives back its matrices, both whole and sharded."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from core.inspection import inspect_model
from core.parallel import Group, shares
from core.plugins.configuration import configure
from core.settings import ModelSettings
from core.weights import Capabilities, Packing, Part, Weight, WeightFormat, Window
from core.weights.matrix import plan_matrices

# The number of ranks, and the unit of sharding. An MLP is split at the format's granule (None), and
# attention at its heads, which may end inside a block. With eight ranks, some shards are empty.
_LAYOUTS = ((2, None), (3, 20), (8, None))


def check_format(
    folder: str | Path,
    *,
    original: str | Path | None = None,
    tolerance: float = 0,
    **settings: Any,
) -> float:
    """Assert that a format gives back the matrices that went in, whole and cut among ranks.

    For a format that quantises at load, pass a plain `folder` and `quantization=NAME`. For one that
    reads, pass a quantised `folder` and the plain `original`. `tolerance` bounds the norm of each
    matrix's error as a share of its own, and the largest is returned. Ranks must agree exactly.
    """
    chosen, registry = configure(model=folder, **{"log_level": "warning"} | settings)
    subject = inspect_model(chosen, registry)
    as_stored = ModelSettings.create(model=original or folder, quantization=None)
    plain = inspect_model(as_stored, registry).format
    if plain.quantized:
        raise ValueError(f"{original or folder} is quantised. Pass the plain one as `original`.")
    if not any(packing.scale for packing in subject.parts.values()):
        raise AssertionError(
            f"{type(subject.format).__name__} quantises no matrix of {folder}. Pass "
            "quantization=NAME, or give config.json a quantization_config."
        )

    largest, sharded = 0.0, set()
    for part, packing in subject.parts.items():
        values, expected = (
            _read(subject.format, part, packing),
            _read(plain, part, plain.plan(part)),
        )
        error = ((values - expected).norm() / expected.norm().clamp(min=1e-30)).item()
        if not error <= tolerance:  # so that NaN fails
            raise AssertionError(
                f"{part.module} comes back from {packing} with an error of {error:.2g} of its "
                f"norm, where {tolerance:g} is allowed. Look at the scales and the order of the "
                "codes; or, if the format loses that much, raise `tolerance`."
            )
        largest = max(largest, error)
        if packing.scale and (kind := (packing, values.shape)) not in sharded:
            sharded.add(kind)
            _check_shards(subject.format, part, values)
    return largest


def _read(format: WeightFormat, part: Part, packing: Packing) -> Tensor:
    window = Window.of(part)
    weight = format.read(part, packing, window)
    found, needed = _layout(weight), _layout(Weight.empty(packing, *window.shape))
    if found != needed:
        raise AssertionError(
            f"{type(format).__name__}.read gave {part.module} as {found}, where its plan implies "
            f"{needed}."
        )
    return weight.dequantize(slice(None), torch.float32)


def _layout(weight: Weight) -> str:
    held = (f"{name} {t.dtype} {list(t.shape)}" for name, t in weight.tensors().items())
    return f"{weight.packing} [{weight.outputs}, {weight.inputs}] with {' and '.join(held)}"


def _check_shards(format: WeightFormat, part: Part, whole: Tensor) -> None:
    for ranks, unit in _LAYOUTS:
        for side, size in (("row", part.outputs), ("column", part.inputs)):
            cuts = (
                shares.split(size, unit or format.granule, Group(r, ranks)) for r in range(ranks)
            )
            parts = [
                replace(part, row_share=cut) if side == "row" else replace(part, column_share=cut)
                for cut in cuts
            ]
            for rank, (own, values) in enumerate(zip(parts, _load(format, parts), strict=True)):
                expected = whole[own.rows.span, own.columns.span]
                if not torch.equal(values[: len(own.rows), : len(own.columns)], expected):
                    span = own.rows if side == "row" else own.columns
                    raise AssertionError(
                        f"Rank {rank} of {ranks} holds {side}s {span.start} to {span.stop} of "
                        f"{part.module}, and they differ from those of the whole matrix. `read` "
                        "must take codes and scales at the window's offsets, and give "
                        "`window.widest` to `quantize`."
                    )


def _load(format: WeightFormat, parts: list[Part]) -> Iterator[Tensor]:
    """Load each rank's shard. A first pass collects the maxima that real ranks would all-reduce."""
    matrices = [plan_matrices([part], format, None, Capabilities())[0] for part in parts]
    peaks: list[Tensor] = []

    def gather(own: Tensor) -> Tensor:
        peaks.append(own.clone())
        return own

    weights = [matrix.load(format, gather) for matrix in matrices]
    if len(peaks) % len(parts):
        raise AssertionError(
            f"{len(parts)} ranks called `window.widest` {len(peaks)} times in all for "
            f"{parts[0].module}, so some would wait for ever. Call it even for an empty window."
        )
    if peaks:
        weights = [matrix.load(format, lambda _: torch.stack(peaks).amax(0)) for matrix in matrices]
    return (weight.dequantize(slice(None), torch.float32) for weight in weights)
