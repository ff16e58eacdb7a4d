"""Structured output by llguidance: which tokens a grammar allows next."""

from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from core.messages import GrammarVocabulary
from core.step.pages import cdiv

_CACHED_GRAMMARS = 32
_LIMITS = LLParserLimits(verbose_errors=False)  # or an error would quote the whole grammar


class GrammarMatcher:
    """Follows one request's output through its grammar."""

    def __init__(self, compiled: LLMatcher, vocab_size: int) -> None:
        self._compiled, self._mask_bytes = compiled, cdiv(vocab_size, 32) * 4
        self.drafts: list[int] = []
        """The request's drafts, as of its last step."""
        self._ahead: list[tuple[int, LLMatcher]] = []  # a copy for each draft that has a mask

    @cached_property
    def _matcher(self) -> LLMatcher:
        """The request's own copy. Until it runs, it shares the compiled grammar with others."""
        return self._compiled.deep_copy()

    @property
    def error(self) -> str | None:
        """Why the grammar cannot go on, or None. The mask then allows only the end of the text."""
        if not self._matcher.is_error():
            return None
        error = self._matcher.get_error().partition("<non-verbose/>")[0]
        if error.startswith("NoExtension"):
            return "no text can satisfy it"
        return " ".join(error.split())[:300]

    def advance(self, tokens: list[int]) -> None:
        for token in tokens:
            if self._ahead and self._ahead[0][0] == token:  # its copy has consumed it already
                self._matcher = self._ahead.pop(0)[1]
            else:
                self._ahead.clear()
                self._matcher.consume_token(token)

    def masks(self, drafts: int) -> list[bytes]:
        """The allowed tokens, as a bit for each with the lowest id first: for the next token, and
        then after each of so many drafts, until one is not allowed.

        Drafts are tried on copies. Not every grammar can be rolled back, and a rejected draft that
        runs into a dead end must not fail the request.
        """
        matcher, self._ahead = self._matcher, []
        masks = [matcher.compute_bitmask()[: self._mask_bytes]]
        for draft in self.drafts[:drafts]:
            if not masks[-1][draft // 8] >> draft % 8 & 1:
                break
            matcher = matcher.deep_copy()
            matcher.consume_token(draft)
            self._ahead.append((draft, matcher))
            masks.append(matcher.compute_bitmask()[: self._mask_bytes])
        return masks


class GrammarCompiler:
    """Compiles grammars for one tokenizer. It is slow to build. Compiling releases the GIL."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._vocab_size = vocabulary.size
        size = max(vocabulary.size, vocabulary.tokenizer_size)
        self._tokenizer = LLTokenizer(vocabulary.tokenizer, size, vocabulary.eos_ids)
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def matcher(self, grammar: str, output: list[int]) -> GrammarMatcher:
        """A matcher for a request that has generated `output` so far."""
        matcher = GrammarMatcher(self._compiled(grammar), self._vocab_size)
        if output:
            matcher.advance(output)
        return matcher

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first is much the slowest
        return matcher
