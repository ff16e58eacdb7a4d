"""Small seeded checkpoints, written by transformers."""

from core.testing import write_checkpoint as write
from core.testing.checkpoints import VOCABULARY, random_tokens
from tests.support.families import FAMILIES

__all__ = ["SMOL", "VOCABULARY", "random_tokens", "write", "write_family"]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_family(folder, family):
    model_type, changes = FAMILIES[family]
    return write(folder, model_type, **changes)
