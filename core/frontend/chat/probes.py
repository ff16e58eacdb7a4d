"""Learns what a chat template can take, by rendering small conversations at start-up.

It starts from traits that suit any template, and tries to relax one at a time. A change is kept if
its probes, fitted as a request would be, render with none of their text missing.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from core.frontend.chat.history import Fitted, HistoryFitter, Traits
from core.frontend.chat.messages import Turn, to_turn
from core.frontend.tools import Tool
from core.parsers import ToolSyntax

TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "find_forecast",
        "description": "Finds a forecast.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where."}},
            "required": ["city"],
        },
    },
}
_DOCUMENTS = [{"doc_id": 1, "title": "Probe97x", "text": "Probe98x", "author": "Probe99x"}]
_TEXT = re.compile(r"Probe\d+x")
_MANGLED_ARGUMENTS = re.compile(r"""\{'city'|\\"city\\"|\{\{"city""")
_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}


def conversation(script: str) -> list[Turn]:
    """Build a probe from a word for each message, in which every text is unique.

    A word is the first letter of a role, followed by `c` for each call, by `0` if the content is
    empty, and by `n` if the sender has a name.
    """
    texts = (f"Probe{number}x" for number in itertools.count())
    turns: list[Turn] = []
    for word in script.split():
        message: dict[str, Any] = {"role": _ROLES[word[0]]}
        message["content"] = "" if "0" in word else next(texts)
        message["name"] = next(texts) if "n" in word else None
        message["tool_calls"] = [
            {
                "id": f"call_{len(turns):012}{index:012}",
                "function": {"name": "find_forecast", "arguments": {"city": next(texts)}},
            }
            for index in range(word.count("c"))
        ]
        if word[1:] == "c":
            message["reasoning"] = "Hm."  # a template may drop it, but must not refuse it
        turns.append(to_turn(message))
    return turns


class Prober:
    """Finds a template's traits for requests with tools, or for requests without."""

    def __init__(
        self,
        render: Callable[[Fitted], str],
        syntax: ToolSyntax,
        added_tokens: Mapping[str, int],
        tools: Sequence[Tool],
    ) -> None:
        self._render, self._syntax, self._added_tokens = render, syntax, added_tokens
        self._tools, self._traits = tools, Traits()

    def learn(self, names_developer: bool) -> HistoryFitter:
        """Many templates print any role, so only the source tells if it knows "developer"."""
        relax = self._relax
        if not relax(["u a u"], {"content": "text"}, {"content": "parts"}):
            return self._fitter(_AS_SENT)  # it may need variables that only requests give
        relax(["s u", "s u a u"], {"system": True})
        if self._tools:
            places = ({"tools": "variable"}, {"tools": "system_field", "system": True})
            relax(["u", "s u a u"], *places, check=lambda prompt, _: "find_forecast" in prompt)
            self._traits = replace(self._traits, forgets_syntax=self._forgets_syntax())
        relax(["u0 a0 u", "s0 u"], {"empty": ""})
        relax(["u u a a u", "u a a u u"], {"repeated_roles": True})
        if self._traits.system:
            if names_developer:
                relax(["d u"], {"developer": True})
            relax(["s s u", "s d u", "d s u"], {"several_systems": True})
            later = ["s u a s u", "u s a u", "u a u d", "u a s a u"]
            relax(later, {"later_system": True}, check=_in_order)
        relax(["un"], {"names": True})
        shown = ({"documents": "whole"}, {"documents": "text_only"})
        relax(["u", "s u"], *shown, documents=_DOCUMENTS)
        self._learn_calls()
        either = ({"system_without_last_user": each} for each in (True, False))
        relax(["s u a0c t", "s u a"], *either)
        relax(["a u", "s a u", "s a0c t u"], {"assistant_first": True})
        relax(["s", "s a0c t"], {"without_user": True})
        return self._fitter(self._traits)

    def _learn_calls(self) -> None:
        relax, rounds = self._relax, ["u a0c t", "u a0c t a0c t a u"]
        forms = ("json", "dict") if self._syntax.arguments_as_text else ("dict", "json")
        native = [
            {"arguments": form, "null_content": null, "short_ids": short, "results": True}
            for short, null, form in itertools.product((False, True), (False, True), forms)
        ]
        if relax(rounds, *native, check=self._calls_are_sound):
            relax(["u a0cc t t", "u a0cc t t a u"], {"parallel_calls": True})
            ways = ({"text_with_calls": "together"}, {"text_with_calls": "separate"})
            relax(["u ac t", "u ac t ac t a u"], *ways)
            relax(["u a0c u", "u a0cc t a u", "u a0cc u"], {"unanswered_calls": True})
        else:
            relax(
                [*rounds, "u a0cc t t a u"], {"results": True}, {"short_ids": True, "results": True}
            )
        if self._traits.results:
            relax(["u a0c t u", "u a0c t s u"], {"user_after_results": True})
            relax(["u t", "u a t a u", "u a0c t t", "u a0c t u t u"], {"unasked_results": True})

    def _relax(
        self,
        scripts: list[str],
        *changes: Mapping[str, Any],
        check: Callable[[str, str], bool] = lambda prompt, script: True,
        documents: Sequence[Any] = (),
    ) -> bool:
        """Keep the first of the changes with which every probe passes, if there is one."""

        def passes(traits: Traits, script: str) -> bool:
            prompt = self._prompt(traits, script, documents)
            wanted = _TEXT.findall(str([conversation(script), documents]))
            return bool(prompt) and all(t in prompt for t in wanted) and check(prompt, script)

        for change in changes:
            traits = replace(self._traits, **change)
            if all(passes(traits, script) for script in scripts):
                self._traits = traits
                return True
        return False

    def _prompt(self, traits: Traits, script: str, documents: Sequence[Any] = ()) -> str:
        fitted = self._fitter(traits).fit(conversation(script), self._tools, documents)
        try:
            return self._render(fitted)
        except Exception:  # a template may raise anything about the messages it is given
            return ""

    def _fitter(self, traits: Traits) -> HistoryFitter:
        return HistoryFitter(traits, self._syntax, self._added_tokens)

    def _calls_are_sound(self, prompt: str, script: str) -> bool:
        """Some templates encode arguments twice, or open only a conversation's first calls."""
        opener = self._syntax.layout(self._added_tokens).begin.strip()
        if opener in self._syntax.openers and script.count("c") > 1:
            first, second = (prompt.find(text) for text in ("Probe1x", "Probe3x"))
            if (
                opener in prompt[prompt.find("Probe0x") : first]
                and opener not in prompt[first:second]
            ):
                return False
        return not _MANGLED_ARGUMENTS.search(prompt)

    def _forgets_syntax(self) -> bool:
        alone, with_system = (self._prompt(self._traits, script) for script in ("u", "s u"))
        return any(each in alone and each not in with_system for each in self._syntax.openers)


def _in_order(prompt: str, _: str) -> bool:
    """A system message that is moved to the top loses its place, and spoils the cached prefix."""
    found = _TEXT.findall(prompt)
    return found == sorted(found)


_AS_SENT = Traits(
    **{name: True for name, value in vars(Traits()).items() if value is False}  # type: ignore[arg-type]
    | {"empty": "", "tools": "variable", "arguments": "dict", "text_with_calls": "together"}
    | {"documents": "whole"}
    | {"developer": False, "forgets_syntax": False, "null_content": False, "short_ids": False}
)
