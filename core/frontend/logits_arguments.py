"""Turns a request's parameters into the arguments of Core's own logits processors.

Each function returns None if the request does not use its processor. `core/ops/logits.py` says
what the arguments mean.
"""

from functools import lru_cache

from core.errors import InvalidRequestError
from core.frontend.logits_processors import ProcessorRequest
from core.frontend.tokenizer import Tokenizer
from core.messages import ProcessorArguments

_LONGEST = 1 << 30  # more tokens than any request has
_LARGEST_PENALTY = 1e30  # finite, so that DRY alone never leaves a request without a token
_LEAST_THRESHOLD = 1e-9  # above the probabilities that kernels round to 0


def bias(request: ProcessorRequest) -> ProcessorArguments | None:
    params = request.params
    biases, stops = params.logit_bias or {}, params.stop_token_ids if params.min_tokens else []
    if len(stops) == request.vocab_size:
        raise InvalidRequestError("min_tokens cannot hold if every token stops.", "min_tokens")
    if not (biases or stops):
        return None
    tokens = request.token_ids(biases, "logit_bias")
    return [len(tokens), params.min_tokens, *tokens, *map(float, biases.values()), *stops]


def allowed_tokens(request: ProcessorRequest) -> ProcessorArguments | None:
    params, param = request.params, "allowed_token_ids"
    if params.allowed_token_ids is None:
        return None
    allowed = set(request.token_ids(params.allowed_token_ids, param))
    banned = {word[0] for word in _bad_sequences(request) if len(word) == 1}
    if allowed <= banned.union(params.stop_token_ids if params.min_tokens else ()):
        message = f"bad_words and min_tokens ban every one of {param}. Allow another token."
        raise InvalidRequestError(message, param)
    mask = bytearray(-(-request.vocab_size // 8))
    for token in allowed:
        mask[token // 8] |= 1 << token % 8
    return bytes(mask)


def bad_words(request: ProcessorRequest) -> ProcessorArguments | None:
    return [sequences] if (sequences := _bad_sequences(request)) else None


def _bad_sequences(request: ProcessorRequest) -> list[tuple[int, ...]]:
    """Each word as it begins a text, and as it follows a space."""
    words = (word.lstrip() or word for word in request.params.bad_words)
    encoded = (request.encode(gap + word, "bad_words") for word in words for gap in ("", " "))
    return sorted({tuple(each) for each in encoded if each and max(each) < request.vocab_size})


def dry(request: ProcessorRequest) -> ProcessorArguments | None:
    params = request.params
    if not params.dry_multiplier:
        return None
    if params.dry_base <= 1:
        raise InvalidRequestError(f"dry_base should be above 1, not {params.dry_base}.", "dry_base")
    breakers = set(request.token_ids(params.dry_sequence_breaker_ids, "dry_sequence_breaker_ids"))
    for text in params.dry_sequence_breakers:  # after a letter, so that it gets no leading space
        breakers.update(request.encode(f"a{text}", "dry_sequence_breakers")[-1:])
    penalties = []
    for length in range(params.dry_max_ngram + 2):
        try:
            penalty = params.dry_multiplier * params.dry_base ** (
                length - params.dry_allowed_length
            )
        except OverflowError:
            penalty = _LARGEST_PENALTY
        penalties.append(float(min(penalty, _LARGEST_PENALTY)))
    return [
        *(min(params.dry_range, _LONGEST), params.dry_max_ngram, params.dry_allowed_length),
        *(params.dry_max_occurrences, params.dry_early_exit_match_len),
        *penalties,
        *sorted(breakers),
    ]


def thinking_budget(request: ProcessorRequest) -> ProcessorArguments | None:
    budget, syntax = request.params.thinking_token_budget, request.reasoning
    if budget is None:
        return None
    if not (syntax and request.tokenizer):
        raise InvalidRequestError(
            "thinking_token_budget needs the markers of the model's reasoning, and none are known. "
            "Leave it out, or start with --reasoning-parser.",
            "thinking_token_budget",
        )
    if request.reasoning_phase == "closed":
        return None
    start = [] if request.reasoning_phase == "open" else _spellings(request.tokenizer, syntax.start)
    end = _spellings(request.tokenizer, syntax.end)
    request.token_ids([choices[0] for choices in end], "The marker that ends reasoning")
    return [min(budget, _LONGEST), len(start), [*start, *end]]


@lru_cache(8)
def _spellings(tokenizer: Tokenizer, marker: str) -> list[list[int]]:
    """The marker's tokens, each followed by its alternatives.

    Where a marker is plain text, its first token may merge with the text before it, and its last
    with the text after it.
    """
    tokens = tokenizer.encode(marker, False)
    spellings, added = [[token] for token in tokens], set(tokenizer.added_tokens.values())
    for index, merges in ((0, bytes.endswith), (-1, bytes.startswith)):
        if tokens[index] not in added:
            text = tokenizer.token_bytes(tokens[index])
            text = text.lstrip() or text if index == 0 else text
            others = (n for n in range(tokenizer.size) if n != tokens[index] and n not in added)
            spellings[index] += [n for n in others if merges(tokenizer.token_bytes(n), text)]
    return spellings


def xtc(request: ProcessorRequest) -> ProcessorArguments | None:
    params = request.params
    if not params.xtc_probability:
        return None
    # As in Aphrodite, a greedy request takes the likeliest token that XTC leaves at temperature 1.
    filters = (params.temperature, params.top_k, params.top_p, params.min_p)
    controls = filters if params.temperature else (1, 0, 1, 0)
    threshold = max(params.xtc_threshold, _LEAST_THRESHOLD)
    return [float(each or 0) for each in (threshold, params.xtc_probability, *controls)]
