"""From what a request demands of its output to a grammar that is known to compile."""

import json
import threading
from typing import Any

from core.errors import InvalidRequestError, summarize
from core.frontend.assets import Assets
from core.frontend.grammar_validator import GrammarValidator, Validation
from core.frontend.params import SamplingParams, StructuredOutputsParams
from core.frontend.tokenizer import Tokenizer
from core.messages import GrammarVocabulary
from core.parsers import ReasoningSyntax, spell

_PARAM = "structured_outputs"
_WHITESPACE = r"[\x20\x0A\x09]{1,20}"  # bounded, or a small model may write nothing else


class Grammars:
    """Costs nothing until the first request that has one. May be called from any thread."""

    def __init__(self, assets: Assets) -> None:
        self._assets, self._lock = assets, threading.Lock()
        self._opened: tuple[GrammarVocabulary, GrammarValidator] | None = None

    def write(
        self, params: SamplingParams, prompt: list[int]
    ) -> tuple[str, GrammarVocabulary | None]:
        tokenizer, reasoning = self._assets.tokenizer, self._assets.reasoning_syntax
        if not (demand := params.structured_outputs):
            return "", None
        if not tokenizer or not self._assets.eos_ids:
            message = "Structured output needs a tokenizer that has an end-of-text token."
            raise InvalidRequestError(message, _PARAM)
        for name in ("ignore_eos", "min_tokens"):
            if getattr(params, name):
                message = f"A grammar decides where the output ends. Leave {name} out."
                raise InvalidRequestError(message, name)

        lexicon, trials = self._open(tokenizer)
        try:
            verdict = trials.judge(answer := _answer(demand))
        except (ValueError, TypeError, RecursionError) as error:
            verdict = Validation(summarize(error)[:300])
        if not (fault := verdict.fault):
            answer = answer if verdict.lark is None else {"lark_grammar": verdict.lark}
            parts = [answer | {"name": "answer"}]
            if reasoning and (rules := _reasoning_first(reasoning, tokenizer, prompt)):
                parts.insert(0, {"lark_grammar": rules})
            return json.dumps({"grammars": parts}), lexicon
        kind = "JSON schema" if demand.json is not None else "grammar"
        raise InvalidRequestError(f"The {kind} cannot be enforced: {fault.rstrip('.')}.", _PARAM)

    def close(self) -> None:
        if self._opened:
            self._opened[1].close()

    def _open(self, tokenizer: Tokenizer) -> tuple[GrammarVocabulary, GrammarValidator]:
        with self._lock:
            if not self._opened:
                size, ends = self._assets.source.config["vocab_size"], sorted(self._assets.eos_ids)
                lexicon = GrammarVocabulary(tokenizer.as_json(), tokenizer.size, size, ends)
                self._opened = lexicon, GrammarValidator(lexicon)
            return self._opened


def _answer(demand: StructuredOutputsParams) -> dict[str, Any]:
    from llguidance import regex_to_lark

    if demand.regex is not None:
        if (len(demand.regex) - len(demand.regex.rstrip("\\"))) % 2:
            raise ValueError("the regex ends in a lone backslash")
        return {"lark_grammar": f"start: /{regex_to_lark(demand.regex, '')}/"}
    if demand.choice is not None:
        # As one terminal: alternatives of a rule are limited to a few thousand.
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(_quote, demand.choice))}
    if demand.grammar is not None:
        return {"lark_grammar": demand.grammar}  # or GBNF, which its trial translates
    schema = {"type": "object"} if demand.json is None else demand.json
    schema = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise ValueError("it should be a JSON object")
    spacing: dict[str, Any] = {"whitespace_pattern": demand.whitespace_pattern or _WHITESPACE}
    if demand.disable_any_whitespace or demand.whitespace_pattern == "":
        spacing = {"whitespace_flexible": False}
    return {"json_schema": {"x-guidance": spacing} | schema}


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _reasoning_first(syntax: ReasoningSyntax, tokenizer: Tokenizer, prompt: list[int]) -> str:
    """Rules that let the model think freely before its answer, if after this prompt it can."""
    phase, added = syntax.phase(tokenizer.tail(prompt)), tokenizer.added_tokens
    if phase == "closed":
        return ""
    lazy = "" if syntax.end in added else "[lazy]"  # no regular expression matches an added token
    thinking = r"thoughts /\s{0,4}/"
    if phase == "optional":
        thinking = f"({spell(syntax.start, added)} {thinking})?"
    return f"start: {thinking} @answer\nthoughts{lazy}: /(?s:.*)/ {spell(syntax.end, added)}"
