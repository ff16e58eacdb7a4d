"""What a speculative-decoding method is made of."""

from core.layers.drafting import DraftEmbedding, DraftHead, TargetStates
from core.worker.speculation.drafter import DraftContext, Drafter
from core.worker.speculation.mtp import HiddenStateDrafter
from core.worker.speculation.step import DraftStep

__all__ = [
    "DraftContext",
    "DraftEmbedding",
    "DraftHead",
    "DraftStep",
    "Drafter",
    "HiddenStateDrafter",
    "TargetStates",
]
