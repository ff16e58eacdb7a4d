"""The front end's half of the logits processors: working out each request's arguments."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from core.errors import InvalidRequestError
from core.frontend.params import SamplingParams
from core.frontend.tokenizer import Tokenizer
from core.messages import Sampling, pack_arguments
from core.parsers import ReasoningSyntax
from core.plugins import Registry


@dataclass(frozen=True)
class ProcessorRequest:
    """What a logits processor may know of a request, to work out its arguments."""

    params: SamplingParams
    """With the defaults of generation_config.json filled in, and the end-of-text tokens among its
    `stop_token_ids`. A greedy request has a temperature of 0."""
    vocab_size: int
    tokenizer: Tokenizer | None
    reasoning: ReasoningSyntax | None
    reasoning_phase: str
    """Where the prompt leaves the reasoning, as `ReasoningSyntax.phase` says."""

    def encode(self, text: str, param: str) -> list[int]:
        """Tokenise the text of a parameter. An error names `param`."""
        if not self.tokenizer:
            raise InvalidRequestError(f"{param} needs a tokenizer. Start with --tokenizer.", param)
        try:
            return self.tokenizer.encode(text, False)
        except InvalidRequestError:
            raise InvalidRequestError(f"{param} has half a surrogate pair.", param) from None

    def token_ids(self, values: Iterable[Any], param: str) -> list[int]:
        """Check that a parameter's values are tokens of this model. An error names `param`."""
        return check_token_ids(values, self.vocab_size, param)


def check_token_ids(values: Iterable[Any], vocab_size: int, param: str) -> list[int]:
    try:
        tokens = list(map(operator.index, values))
    except TypeError:
        raise InvalidRequestError(f"{param} should hold integer token ids.", param) from None
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab_size:
            raise InvalidRequestError(
                f"{param} has the token id {token}, but this model's ids run from 0 to "
                f"{vocab_size - 1}.",
                param,
            )
    return tokens


class ProcessorChain:
    """The installed logits processors, each with the function that makes its arguments."""

    def __init__(self, registry: Registry) -> None:
        entries = registry.logits_processors
        self._functions = {
            each: registry.load(each.arguments) for each in entries if each.arguments
        }

    def add_arguments(self, sampling: Sampling, request: ProcessorRequest) -> Sampling:
        """Return `sampling` with the arguments of the processors that the request uses."""
        packed = {}
        for entry, function in self._functions.items():
            if (arguments := function(request)) is not None:
                packed[entry.name] = pack_arguments(arguments)
                if entry.applies_filters:
                    sampling = replace(sampling, top_k=0, top_p=1, min_p=0)
        return replace(sampling, processors=packed)
