"""Turns a reasoning effort into the nearest thing that a chat template has."""

from collections.abc import Callable, Mapping
from typing import Any

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_LEVELS = ("low", "medium", "high")
_NONSENSE = "Probe0level"


class EffortScale:
    """The levels of `reasoning_effort` that one template tells apart, and its on-off switches."""

    def __init__(self, render: Callable[[Mapping[str, Any]], str], source: str) -> None:
        """`render` gives a probe's prompt under some variables, or "" if the template raises."""

        def quoted(word: str) -> bool:
            return f'"{word}"' in source or f"'{word}'" in source

        def prompt(level: str) -> str:
            return render(self._switches(True) | {"reasoning_effort": level})

        self._has_mode = "thinking_mode" in source and quoted("disabled")
        unset = render(self._switches(True))
        prompts = {level: text for level in LEVELS if (text := prompt(level))}
        self._takes_none = quoted("none") and bool(prompt("none"))
        if _NONSENSE in prompt(_NONSENSE):  # it prints any word, so the model's are assumed
            self._levels = [each for each in LEVELS if each in _USUAL_LEVELS or quoted(each)]
        else:
            # A level that changes nothing is the default one if the source names it, or else any.
            plain = [level for level, text in prompts.items() if text == unset]
            unknown = set(plain) - set([*filter(quoted, plain)] or plain)
            self._levels = [level for level in prompts if level not in unknown]
        self._has_switch = render(self._switches(False)) != unset

    def expand(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Return the variables with their effort translated. Switches that they set are kept."""
        effort = variables.get("reasoning_effort")
        if effort not in ("none", *LEVELS):
            return dict(variables)
        expanded = self._switches(effort != "none") | dict(variables)
        if effort == "none" and self._takes_none:
            return expanded
        if not self._levels or (effort == "none" and self._has_switch):
            del expanded["reasoning_effort"]
            return expanded
        wanted = 0 if effort == "none" else LEVELS.index(effort)
        nearest = min(reversed(self._levels), key=lambda level: abs(LEVELS.index(level) - wanted))
        return expanded | {"reasoning_effort": nearest}

    def _switches(self, on: bool) -> dict[str, Any]:
        mode = {"thinking_mode": "enabled" if on else "disabled"} if self._has_mode else {}
        return {"enable_thinking": on, "thinking": on, **mode}
