"""A model's cache of quantised activations."""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from core.weights import Activations, Quantized


class QuantizedInputs:
    """A cache from an activation tensor to its quantised form, shared by a model's layers.

    It lets model code pass plain tensors whatever the weight format. An entry is freed with its
    tensor, and is ignored once the tensor has been changed in place.
    """

    def __init__(self) -> None:
        self._entries = WeakIdKeyDictionary()

    def get(self, x: Tensor, scheme: Activations, scale: float) -> Quantized | None:
        key, quantized = self._entries.get(x, (None, None))
        return quantized if key == (scheme, scale, x._version) else None

    def put(self, x: Tensor, scheme: Activations, scale: float, quantized: Quantized) -> None:
        self._entries[x] = (scheme, scale, x._version), quantized
