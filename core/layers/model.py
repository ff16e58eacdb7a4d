"""The base class of models, and their view of config.json."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from core.attention import Batch
from core.layers.pooler import Dense


class ModelConfig:
    """The keys of config.json as attributes, with transformers' defaults and standard names."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(f"config.json has no {name!r}")
        return self._values[name]

    def get(self, name: str, default: Any = None) -> Any:
        """The value, or `default` if it is missing or null."""
        value = self._values.get(name)
        return default if value is None else value

    def to_dict(self) -> dict[str, Any]:
        return dict(self._values)


class Model(nn.Module):
    """A decoder. Its attributes carry the checkpoint's names, so it needs no loading code.

    It is built on the meta device. Plain `nn.Parameter`s are read by name as well.
    """

    optional_prefix: ClassVar[str] = "model."
    """The prefix that tensor names lack in a checkpoint saved without the LM head."""

    unused_tensors: tuple[str, ...] = ("*.rotary_emb.inv_freq",)
    """Globs for tensors that a checkpoint may hold and this model ignores on purpose."""

    other_names: tuple[tuple[str, str], ...] = ()
    """Other spellings that a checkpoint may have for this model's tensors: pairs of a regular
    expression and its replacement. Each applies to a name, and to what earlier pairs made of it."""

    max_captured: int | None = None
    """A step of more requests than this is not captured, and runs from Python."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()

    def forward(self, batch: Batch) -> Tensor:
        """Return the final hidden states, [tokens, hidden]."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits [rows, vocabulary] of those rows of hidden states."""
        return self.lm_head(hidden)  # type: ignore[operator]

    def classifier(self, hidden: int, labels: int) -> Sequence[Dense]:
        """Build the head of a sequence-classification checkpoint, which takes pooled states."""
        return [Dense("score", hidden, labels, bias=False)]

    def add_mtp(self) -> nn.Module | None:
        """Build and attach the multi-token-prediction layer, if the config has one.

        Called with a batch of the *next* tokens and the hidden states, it returns states for
        `logits` that predict the tokens after those.
        """
        return None

    def after_load(self) -> None:
        """Compute whatever derives from the loaded weights."""
