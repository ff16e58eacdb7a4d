"""Fits any valid conversation to what one chat template can take, and drops none of its text."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from core.frontend import tools as as_text
from core.frontend.chat.messages import REASONING_KEYS, Turn
from core.frontend.tools import Tool
from core.parsers import ToolSyntax

_INSTRUCTIONS = ("system", "developer")
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")
_NO_RESULT = "(no result)"


@dataclass(frozen=True)
class Traits:
    """What a chat template can take. The defaults ask only for alternating turns of text."""

    content: Literal["text", "parts"] = "text"
    empty: str = "..."
    """What to send in place of empty content, which some templates refuse."""
    system: bool = False
    developer: bool = False
    several_systems: bool = False
    later_system: bool = False
    repeated_roles: bool = False
    assistant_first: bool = False
    """Whether a conversation may begin with anything but a user's turn."""
    without_user: bool = False
    """Whether a conversation may have no user's turn at all."""
    names: bool = False
    """Whether it shows a user's name."""
    system_without_last_user: bool = True
    """Some templates show the system message inside the last turn, and only if it is a user's."""
    documents: Literal["whole", "text_only", "none"] = "none"
    """What it shows of each of `documents`."""

    tools: Literal["variable", "system_field", "text"] = "text"
    """Where the tools go: in `tools`, in the system message's `tools`, or in its content."""
    forgets_syntax: bool = False
    """Whether a system message replaces the template's own account of how to call tools."""
    arguments: Literal["dict", "json", "inline"] = "inline"
    """The form of a call's arguments. With "inline", calls are written into the content."""
    null_content: bool = False
    """Whether a message with only calls needs the content None."""
    short_ids: bool = False
    """Whether ids must be nine letters and digits."""
    results: bool = False
    """Whether it knows the role "tool"."""
    parallel_calls: bool = False
    text_with_calls: Literal["together", "separate", "inline"] = "inline"
    unanswered_calls: bool = False
    unasked_results: bool = False
    user_after_results: bool = False


class Fitted(NamedTuple):
    """The arguments for a template."""

    messages: list[dict[str, Any]]
    tools: list[Tool] | None
    documents: list[Any] | None


class HistoryFitter:
    """Rewrites conversations for a template with the given traits.

    What the template takes passes through unchanged. A turn's form depends only on its neighbours,
    so a conversation that grows keeps its cached prefix.
    """

    def __init__(self, traits: Traits, syntax: ToolSyntax, added_tokens: Mapping[str, int]) -> None:
        self.traits, self._syntax, self._layout = traits, syntax, syntax.layout(added_tokens)

    def fit(
        self, turns: list[Turn], tools: Sequence[Tool] = (), documents: Sequence[Any] = ()
    ) -> Fitted:
        traits = self.traits
        head = list(itertools.takewhile(lambda turn: turn["role"] in _INSTRUCTIONS, turns))
        body = self._merge([*map(self._fit_role, turns[len(head) :])])
        body = self._merge(list(self._fit_calls(body)))
        head = self._fit_instructions([*map(self._fit_developer, head)], tools, documents)
        ends_with_user = bool(body) and body[-1]["role"] == "user"
        if head and not (traits.system and (ends_with_user or traits.system_without_last_user)):
            instructions, head = _joined(*head) | {"role": "user"}, []
            if body and body[0]["role"] == "user":
                instructions = _joined(instructions, body.pop(0))
            body.insert(0, instructions)
        roles = [turn["role"] for turn in body]
        may_begin = traits.assistant_first and (traits.without_user or "user" in roles)
        if not may_begin and roles[:1] != ["user"]:
            body.insert(0, {"role": "user", "content": ""})
        if traits.documents == "text_only":
            documents = [*map(as_text.fold_into_text, documents)]
        return Fitted(
            [*map(self._to_message, head + body)],
            list(tools) if tools and traits.tools == "variable" else None,
            list(documents) if documents and traits.documents != "none" else None,
        )

    def _fit_developer(self, turn: Turn) -> Turn:
        unknown = turn["role"] == "developer" and not self.traits.developer
        return turn | {"role": "system"} if unknown else turn

    def _fit_role(self, turn: Turn) -> Turn:
        if turn["role"] in _INSTRUCTIONS and not self.traits.later_system:
            return turn | {"role": "user"}
        if turn["role"] == "user" and turn.get("name") and not self.traits.names:
            return turn | {"content": f"{turn['name']}: {turn['content']}"}
        return self._fit_developer(turn)

    def _fit_instructions(
        self, head: list[Turn], tools: Sequence[Tool], documents: Sequence[Any]
    ) -> list[Turn]:
        """Return the leading system messages, with whatever the template has no other place for."""
        traits, notes = self.traits, []
        if head and not traits.several_systems:
            head = [_joined(*head)]
        if documents and traits.documents == "none":
            notes.append(as_text.describe_documents(documents))
        if tools and traits.tools == "text":
            notes.append(as_text.describe_tools(tools, self._layout))
        elif tools and traits.forgets_syntax and (head or notes):
            notes.append(as_text.explain_calls(self._layout))
        extra = {"role": "system", "content": "\n\n".join(notes)}
        if tools and traits.tools == "system_field":
            extra["tools"] = as_text.dumps([tool.get("function", tool) for tool in tools])
        elif not notes:
            return head
        return [_joined(head[0], extra), *head[1:]] if head else [extra]

    def _merge(self, turns: list[Turn]) -> list[Turn]:
        """Join consecutive turns of the user, or of the assistant, if roles must alternate."""
        if self.traits.repeated_roles:
            return turns
        merged: list[Turn] = []
        for role, group in itertools.groupby(turns, lambda turn: turn["role"]):
            run = list(group)
            merged += [_joined(*run)] if role in ("user", "assistant") else run
        return merged

    def _fit_calls(self, turns: list[Turn]) -> Iterator[Turn]:
        traits, numbers, position = self.traits, itertools.count(), 0
        while position < len(turns):
            turn, position = turns[position], position + 1
            if "tool_calls" not in turn:
                unasked = turn["role"] == "tool" and not traits.unasked_results
                yield _result_as_user(turn) if unasked else turn
                continue
            start = position
            while position < len(turns) and turns[position]["role"] == "tool":
                position += 1
            pairs, surplus = _pair(turn["tool_calls"], turns[start:position])
            pairs = [self._identify(*pair, next(numbers)) for pair in pairs]
            fitted = self._fit_round(turn, pairs, is_last=start == len(turns))
            native = traits.unasked_results and fitted[-1]["role"] == "tool"
            rest = surplus if native else [*map(_result_as_user, surplus)]
            following = [*rest, *turns[position : position + 1]]
            yield from fitted
            interrupted = following and following[0]["role"] not in ("assistant", "tool")
            if interrupted and fitted[-1]["role"] == "tool" and not traits.user_after_results:
                yield {"role": "assistant", "content": ""}
            yield from rest

    def _identify(self, call: Turn, result: Turn | None, number: int) -> tuple[Turn, Turn | None]:
        """Give a call and its result an id that the model and the template accept."""
        call_id = self._syntax.history_id(call["name"], number) or call["id"]
        if not call_id or (self.traits.short_ids and not _SHORT_ID.fullmatch(call_id)):
            call_id = f"call{number:05}"
        named = result and {"name": call["name"], **result, "tool_call_id": call_id}
        return call | {"id": call_id}, named

    def _fit_round(
        self, turn: Turn, pairs: list[tuple[Turn, Turn | None]], is_last: bool
    ) -> list[Turn]:
        """Return the turns for one message with calls, and for their results."""
        traits, text = self.traits, turn["content"]
        bare = {key: value for key, value in turn.items() if key != "tool_calls"}
        if traits.arguments == "inline" or (text and traits.text_with_calls == "inline"):
            written = as_text.write_calls([call for call, _ in pairs], self._layout)
            results = [result for _, result in pairs if result]
            native = traits.results and traits.arguments == "inline"
            said = bare | {"content": f"{text}\n{written}" if text else written}
            return [said, *(results if native else map(_result_as_user, results))]

        fitted = []
        if text and traits.text_with_calls == "separate":
            fitted.append({"role": "assistant", "content": text})
            bare["content"] = ""
        for group in [pairs] if traits.parallel_calls else [[pair] for pair in pairs]:
            fitted.append(bare | {"tool_calls": [call for call, _ in group]})
            bare = {"role": "assistant", "content": ""}
            for call, result in group:
                if result or not (traits.unanswered_calls or (is_last and group[-1] is pairs[-1])):
                    missing = {"name": call["name"], "tool_call_id": call["id"]}
                    fitted.append(result or {"role": "tool", "content": _NO_RESULT, **missing})
        return fitted

    def _to_message(self, turn: Turn) -> dict[str, Any]:
        traits, message = self.traits, dict(turn)
        if calls := turn.get("tool_calls"):
            key = "arguments" if traits.arguments == "dict" else "text"
            message["tool_calls"] = [
                {
                    "id": call["id"],
                    "type": "function",
                    "function": {"name": call["name"], "arguments": call[key]},
                }
                for call in calls
            ]
            if traits.null_content and not turn["content"]:
                return message | {"content": None}
        text = turn["content"] or ("" if calls else traits.empty)
        message["content"] = text if traits.content == "text" else [{"type": "text", "text": text}]
        return message


def _pair(
    calls: list[Turn], results: list[Turn]
) -> tuple[list[tuple[Turn, Turn | None]], list[Turn]]:
    """Give each call its result: by id, or else in order. Also returns the results left over."""
    places: dict[str, list[int]] = {}
    for index, call in reversed(list(enumerate(calls))):
        places.setdefault(call["id"], []).append(index)
    answers, unmatched = {}, []
    for result in results:
        if waiting := places.get(str(result.get("tool_call_id", ""))):
            answers[waiting.pop()] = result
        else:
            unmatched.append(result)
    rest = iter(unmatched)
    return [(call, answers.get(i) or next(rest, None)) for i, call in enumerate(calls)], list(rest)


def _result_as_user(result: Turn) -> Turn:
    return {"role": "user", "content": as_text.describe_result(result["content"])}


def _joined(*turns: Turn) -> Turn:
    """Return one turn with the first one's role, and the text, reasoning and calls of all."""
    joined = {key: value for turn in reversed(turns) for key, value in turn.items()}
    for key in joined.keys() & {"content", *REASONING_KEYS}:
        joined[key] = "\n\n".join(turn[key] for turn in turns if turn.get(key))
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for turn in turns for call in turn.get("tool_calls", ())]
    return joined
