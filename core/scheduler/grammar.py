"""Which tokens a grammar allows next."""

from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from core.messages import GrammarVocabulary

_CACHED_GRAMMARS = 32
_LIMITS = LLParserLimits(verbose_errors=False)  # or an error would quote the whole grammar


class GrammarMatcher:
    """One request's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: int) -> None:
        self._matcher, self._mask_bytes = matcher, -(-vocabulary // 8)

    @property
    def fault(self) -> str | None:
        """Why it cannot go on. Its mask then allows only the end of the text."""
        if not self._matcher.is_error():
            return None
        error = self._matcher.get_error().partition("<non-verbose/>")[0]
        if error.startswith("NoExtension"):
            return "no text can satisfy it"
        return " ".join(error.split())[:300]

    def advance(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)

    def mask(self) -> bytes:
        """A bit for each token, the lowest first."""
        return self._matcher.compute_bitmask()[: self._mask_bytes]


class GrammarCompiler:
    """Slow to build. It releases the GIL as it compiles."""

    def __init__(self, lexicon: GrammarVocabulary) -> None:
        self._vocabulary = lexicon.size
        size = max(lexicon.size, lexicon.tokenizer_size)
        self._tokenizer = LLTokenizer(lexicon.tokenizer, size, lexicon.eos_ids)
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def guide(self, grammar: str, output: list[int]) -> GrammarMatcher:
        """For a request that has written `output` so far."""
        guide = GrammarMatcher(self._compiled(grammar).deep_copy(), self._vocabulary)
        guide.advance(output)
        return guide

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first is much the slowest
        return matcher
