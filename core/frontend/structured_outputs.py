"""Turns a request's `structured_outputs` into an llguidance grammar that is known to compile."""

import json
import threading
from typing import Any

from core.errors import InvalidRequestError, summarize
from core.frontend.assets import Assets
from core.frontend.grammar_validator import GrammarValidator, Validation
from core.frontend.params import SamplingParams, StructuredOutputsParams
from core.frontend.structural_tags import structural_tag_grammar
from core.frontend.tokenizer import Tokenizer
from core.messages import GrammarVocabulary
from core.parsers import ReasoningSyntax, spell, text_until
from core.parsers.enforceable import enforceable

_PARAM = "structured_outputs"
_WHITESPACE = r"[\x20\x0A\x09]{1,20}"  # bounded, or a small model may write nothing else


class GrammarBuilder:
    """Builds and validates requests' grammars. Thread-safe; it starts nothing until first used."""

    def __init__(self, assets: Assets) -> None:
        self._assets, self._lock = assets, threading.Lock()
        self._started: tuple[GrammarVocabulary, GrammarValidator] | None = None

    def build(
        self, params: SamplingParams, prompt: list[int]
    ) -> tuple[str, GrammarVocabulary | None]:
        """Return the grammar and the vocabulary to match it against, or an empty grammar."""
        tokenizer, reasoning = self._assets.tokenizer, self._assets.reasoning_syntax
        if not (constraint := params.structured_outputs):
            return "", None
        if not tokenizer or not self._assets.eos_ids:
            message = "Structured output needs a tokenizer that has an end-of-text token."
            raise InvalidRequestError(message, _PARAM)
        for name in ("ignore_eos", "min_tokens"):
            if getattr(params, name):
                message = f"A grammar decides where the output ends. Leave {name} out."
                raise InvalidRequestError(message, name)

        vocabulary, validator = self._start(tokenizer)
        try:
            result = validator.validate(answer := _answer_grammar(constraint, tokenizer))
        except (ValueError, TypeError, RecursionError) as error:
            result = Validation(summarize(error)[:300])
        if not (problem := result.error):
            answer = answer if result.lark is None else {"lark_grammar": result.lark}
            parts = [answer | {"name": "answer"}]
            if reasoning and (rules := _reasoning_rules(reasoning, tokenizer, prompt)):
                parts.insert(0, {"lark_grammar": rules})
            return json.dumps({"grammars": parts}), vocabulary
        kind = "JSON schema" if constraint.json is not None else "grammar"
        kind = kind if constraint.structural_tag is None else "structural_tag"
        raise InvalidRequestError(f"The {kind} cannot be enforced: {problem.rstrip('.')}.", _PARAM)

    def close(self) -> None:
        if self._started:
            self._started[1].close()

    def _start(self, tokenizer: Tokenizer) -> tuple[GrammarVocabulary, GrammarValidator]:
        with self._lock:
            if not self._started:
                size = self._assets.source.config["vocab_size"]
                eos_ids = sorted(self._assets.eos_ids)
                vocabulary = GrammarVocabulary(tokenizer.as_json(), tokenizer.size, size, eos_ids)
                self._started = vocabulary, GrammarValidator(vocabulary)
            return self._started


def _answer_grammar(constraint: StructuredOutputsParams, tokenizer: Tokenizer) -> dict[str, Any]:
    from llguidance import regex_to_lark

    if constraint.regex is not None:
        if (len(constraint.regex) - len(constraint.regex.rstrip("\\"))) % 2:
            raise ValueError("the regex ends in a lone backslash")
        return {"lark_grammar": f"start: /{regex_to_lark(constraint.regex, '')}/"}
    if constraint.choice is not None:
        # This is one terminal, because a rule may have only a few thousand alternatives.
        return {
            "lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(_quote, constraint.choice))
        }
    if (tag := constraint.structural_tag) is not None:
        return {"lark_grammar": structural_tag_grammar(tag, tokenizer.added_tokens)}
    if constraint.grammar is not None:
        return {"lark_grammar": constraint.grammar}  # or GBNF, which the validator translates
    schema = {"type": "object"} if constraint.json is None else constraint.json
    schema = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise ValueError("it should be a JSON object")
    spacing: dict[str, Any] = {"whitespace_pattern": constraint.whitespace_pattern or _WHITESPACE}
    if constraint.disable_any_whitespace or constraint.whitespace_pattern == "":
        spacing = {"whitespace_flexible": False}
    return {"json_schema": {"x-guidance": spacing} | enforceable(schema)}


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _reasoning_rules(syntax: ReasoningSyntax, tokenizer: Tokenizer, prompt: list[int]) -> str:
    """Return rules that allow free reasoning before the answer, or none if the prompt closed it."""
    phase, added = syntax.phase(tokenizer.tail(prompt)), tokenizer.added_tokens
    if phase == "closed":
        return ""
    skip, answer = f"({spell(syntax.skip, added)})?" if syntax.skip else "", "@answer"
    if syntax.headers:  # the answer has its header after reasoning too
        answer = f"{skip} @answer"
    if syntax.answer:
        opening, closing = (spell(marker, added) for marker in syntax.answer)
        answer = f"(@answer | {opening} @answer {closing})"
    rule = rf"thoughts /\s{{0,4}}/ {answer}"
    if phase == "optional":
        rule = f"{spell(syntax.start, added)} {rule} | {skip} @answer"
    return f"start: {rule}\n{text_until('thoughts', syntax.end, added)}"
