"""Weight matrices: how they are described to kernels, and how they come from a checkpoint."""

from core.weights.checkpoint import Checkpoint
from core.weights.formats import Matrix, Unquantized, WeightFormat
from core.weights.packing import Packing, Weight

__all__ = ["Checkpoint", "Matrix", "Packing", "Unquantized", "Weight", "WeightFormat"]
