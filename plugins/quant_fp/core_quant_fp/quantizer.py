"""Quantising at load, one matrix at a time."""

import logging
import math
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from core.errors import StartupError
from core.settings import ModelSettings
from core.weights import Packing, Part, Weight, WeightFormat, Window, quantize
from core_quant_fp.recipes import recipe
from core_quant_fp.rounding import column_importance, is_searched, round_matrix

log = logging.getLogger("core.quant_fp")

_SAMPLE_RUNS, _RUN_ROWS = 4, 128
_PEAK_ROWS = 1024


class Quantizer(WeightFormat):
    """The format for -q, which reads a matrix from the checkpoint's format and rounds it.

    What the rounding needs to know of a whole matrix, each rank reads for itself. So the weights
    are the same however they are sharded, and the same as `core quantize` writes.
    """

    knows_all_packings = True

    def __init__(self, source: WeightFormat, settings: ModelSettings) -> None:
        self.checkpoint = source.checkpoint
        self._source = source
        self._recipe = recipe(settings)
        self._roles = {"linear", "head"} if settings.quantize_head else {"linear"}
        self._warned = False
        self._siblings: defaultdict[str, set[Part]] = defaultdict(set)
        self._peaks: dict[str, float] = {}
        self.granule = math.lcm(source.granule, self._recipe.granule)

    def plan(self, part: Part) -> Packing:
        stored, target = self._source.plan(part), self._recipe.packing(part)
        if stored.element in (target.element, self._recipe.general.element):
            return stored
        if stored.integer and target.integer and stored.bits <= target.bits:
            return stored
        if not stored.scale:
            # A linear layer that a quantised checkpoint keeps in full precision stays that way.
            if part.role not in self._roles or (self._source.quantized and part.role == "linear"):
                return stored
        elif not self._warned and not self.checkpoint.synthetic:
            self._warned = True
            log.warning(
                "The checkpoint is already %s, so -q rounds its weights a second time. "
                "The full-precision model would lose less.",
                stored.element,
            )
        if _has_global_scale(target):
            self._siblings[_parent(part)].add(replace(part, row_share=None, column_share=None))
        return target

    def column_order(self, part: Part) -> Tensor | None:
        return self._source.column_order(part) if self.plan(part).permuted else None

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        if packing == self._source.plan(part):
            return self._source.read(part, packing, window)
        try:
            if not is_searched(packing):
                return quantize(self._values(part, window), packing, window.widest)
            if not all(window.shape):
                return Weight.empty(packing, *window.shape)
            importance = column_importance(self._sample(part))[window.columns]
            peak = self._peak(part) if _has_global_scale(packing) else 0
            return round_matrix(self._values(part, window), packing, importance, peak)
        except ValueError as error:
            raise StartupError(f"Cannot quantise {part.tensor}: {error}.") from None

    def _values(self, part: Part, window: Window) -> Tensor:
        stored = self._source.plan(part)
        wider = window.aligned(part, stored)
        weight = self._source.read(part, stored, wider)
        if not all(window.shape):
            return torch.empty(window.shape)
        values = weight.dequantize(slice(None), torch.float32) if stored.scale else weight.data
        return values[window.within(wider)]

    def _rows(self, part: Part, start: int, count: int) -> Tensor:
        rows = slice(start, min(start + count, part.outputs))
        return self._values(part, Window(rows, slice(0, part.inputs)))

    def _sample(self, part: Part) -> Tensor:
        """A few runs of rows from all over the matrix."""
        spacing = max(_RUN_ROWS, -(-part.outputs // _SAMPLE_RUNS))
        starts = range(0, part.outputs, spacing)
        return torch.cat([self._rows(part, start, _RUN_ROWS) for start in starts])

    def _peak(self, part: Part) -> float:
        """The largest magnitude in the part and its siblings. They share a global scale, since
        other engines keep only one for a fused projection."""
        parent = _parent(part)
        if parent not in self._peaks:
            self._peaks[parent] = max(
                self._rows(each, start, _PEAK_ROWS).abs().max().nan_to_num(0, 0).item()
                for each in self._siblings[parent]
                for start in range(0, each.outputs, _PEAK_ROWS)
            )
        return self._peaks[parent]


def _has_global_scale(packing: Packing) -> bool:
    return bool(packing.outer) and not packing.outer_group


def _parent(part: Part) -> str:
    return part.module.rpartition(".")[0]
