"""What `embed`, `score` and `classify` return. The names follow vLLM's."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True)
class PoolingOutput:
    """The vector of one input: an embedding, a value for each label, or a single score."""

    data: NDArray[np.float32]
    label: str | None = None
    """From `classify`: the label with the highest value."""

    @property
    def embedding(self) -> list[float]:
        return self.data.tolist()

    @property
    def probs(self) -> list[float]:
        return self.data.tolist()

    @property
    def score(self) -> float:
        return self.data.item()


@dataclass(slots=True)
class PoolingRequestOutput:
    """The output for one text, or for one pair of a query and a document."""

    request_id: str
    outputs: PoolingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
