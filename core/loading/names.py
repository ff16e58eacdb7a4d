"""Maps a model's names for its tensors to a checkpoint's.

A model calls a tensor `model.norm.weight`. A checkpoint may store it as `norm.weight` (saved
without the head), `backbone.norm.weight`, or inside a multimodal wrapper, as
`model.language_model.norm.weight` or `language_model.model.norm.weight`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

OtherNames = Sequence[tuple[str, str]]
"""As `Model.other_names`."""

_BODY_PREFIXES = ("model.", "backbone.")
"""What the part of a model below the head is called."""
_WRAPPER_PREFIXES = ("model.language_model.", "language_model.")
"""Where transformers keeps a wrapper's decoder in memory, and in older checkpoints."""
_DECODER_MODULE = re.compile(r"(?:[A-Za-z_]\w*\.)*(?:language_model|text_model|llm|thinker)\.")


def find_decoder_prefix(stored: Iterable[str]) -> str:
    """The module of a wrapper that holds its decoder, with a final dot. Empty if there is none."""
    prefixes = Counter(match[0] for name in stored if (match := _DECODER_MODULE.match(name)))
    return prefixes.most_common(1)[0][0] if prefixes else ""


class TensorNames:
    """The spellings that one checkpoint may use for a model's tensors."""

    def __init__(
        self, optional_prefix: str, decoder_prefix: str, wrapped: bool, other_names: OtherNames = ()
    ) -> None:
        self._renamings = [(re.compile(pattern), other) for pattern, other in other_names]
        self._body_prefixes = tuple(filter(None, (optional_prefix, *_BODY_PREFIXES)))
        self._decoder_prefix = decoder_prefix
        self._wrapped = wrapped or bool(decoder_prefix)

    def candidates(self, name: str) -> list[str]:
        """The names under which the files may hold a tensor, the likeliest first."""
        unwrapped = self._spellings(name)
        if not self._decoder_prefix:
            return unwrapped
        return [*(self._decoder_prefix + each for each in unwrapped), *unwrapped]

    def aliases(self, name: str) -> list[str]:
        """Every name that a quantization_config may use for a module or a tensor.

        Tools write these lists from a model in memory, whose names need not be those in the files.
        """
        if not self._wrapped:
            return self._spellings(name)
        stored = self._decoder_prefix and name.startswith(self._decoder_prefix)
        unwrapped = self.model_names(name) if stored else self._spellings(name)
        prefixes = dict.fromkeys(("", self._decoder_prefix, *_WRAPPER_PREFIXES))
        return [prefix + each for prefix in prefixes for each in unwrapped]

    def model_names(self, stored: str) -> list[str]:
        """The names that the model may have for a stored tensor."""
        name = stored.removeprefix(self._decoder_prefix)
        prefixed = (prefix + name for prefix in self._body_prefixes)
        return [stored, *self._with_each_body_prefix(name), *prefixed]

    def _spellings(self, name: str) -> list[str]:
        names = [name]
        for pattern, other in self._renamings:
            names += [pattern.sub(other, each) for each in names if pattern.search(each)]
        return [spelling for each in names for spelling in self._with_each_body_prefix(each)]

    def _with_each_body_prefix(self, name: str) -> list[str]:
        own = next((prefix for prefix in self._body_prefixes if name.startswith(prefix)), None)
        if own is None:
            return [name]
        bare = name.removeprefix(own)
        return [name, bare, *(prefix + bare for prefix in _BODY_PREFIXES if prefix != own)]
