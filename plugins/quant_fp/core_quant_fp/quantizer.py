"""Quantising at load, one matrix at a time."""

import logging
import math

import torch

from core.errors import StartupError
from core.settings import ModelSettings
from core.weights import Packing, Part, Weight, WeightFormat, Window, quantize
from core_quant_fp.recipes import recipe

log = logging.getLogger("core.quant_fp")


class Quantizer(WeightFormat):
    """The format for -q, which reads a matrix from the checkpoint's format and rounds it."""

    def __init__(self, source: WeightFormat, settings: ModelSettings) -> None:
        self.checkpoint = source.checkpoint
        self._source = source
        self._target = recipe(settings)
        self._roles = {"linear", "head"} if settings.quantize_head else {"linear"}
        self._warned = False
        self.granule = math.lcm(source.granule, self._target.block[1] or 1)

    def plan(self, part: Part) -> Packing:
        stored = self._source.plan(part)
        if stored.element == self._target.element:
            return stored
        if stored.scale:
            if not self._warned and not self.checkpoint.synthetic:
                self._warned = True
                log.warning(
                    "The checkpoint is already %s, so -q rounds its weights a second time. "
                    "The full-precision model would lose less.",
                    stored.element,
                )
            return self._target
        # A linear layer that a quantised checkpoint keeps in full precision stays that way.
        excluded = self._source.quantized and part.role == "linear"
        return self._target if part.role in self._roles and not excluded else stored

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        stored = self._source.plan(part)
        if packing == stored:
            return self._source.read(part, stored, window)
        wider = window.aligned(part, stored)
        weight = self._source.read(part, stored, wider)
        if not all(window.shape):
            values = torch.empty(window.shape)
        else:
            values = weight.dequantize(slice(None), torch.float32) if stored.scale else weight.data
            values = values[window.within(wider)]
        try:
            return quantize(values, packing, window.widest)
        except ValueError as error:
            raise StartupError(f"Cannot quantise {part.tensor}: {error}.") from None
