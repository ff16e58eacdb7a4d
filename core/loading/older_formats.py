"""Keeps newer packings from a format of -q that was written before them."""

from core.errors import StartupError
from core.weights import Packing, Part, Weight, WeightFormat, Window


class OriginalPackings(WeightFormat):
    """A checkpoint's format, limited to the packings that API 1 had."""

    def __init__(self, source: WeightFormat, quantization: str) -> None:
        self._source, self._quantization = source, quantization
        self.checkpoint, self.quantized = source.checkpoint, source.quantized
        self.granule = source.granule

    def plan(self, part: Part) -> Packing:
        packing = self._source.plan(part)
        original = Packing(packing.element, packing.scale, packing.block, packing.activations)
        known_scale = packing.scale in (None, "float32", "float16", "e8m0")
        if packing != original or packing.integer or not known_scale:
            raise StartupError(
                f"{part.module} is stored as {packing}, which the plugin of -q "
                f"{self._quantization} does not know. Drop -q, or use the full-precision model."
            )
        return packing

    def read(self, part: Part, packing: Packing, window: Window) -> Weight:
        return self._source.read(part, packing, window)
