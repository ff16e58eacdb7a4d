"""The history, and how it is kept within the model's context."""

import re
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from core.errors import CoreError
from core.parsers import Content, Reasoning
from core_api.clients.chat.partners import End, Messages, Partner
from core_api.clients.chat.terminal import Terminal

# No status or code is common to servers, but their words are.
_TOO_LONG = re.compile(r"context[ _](length|size|window)|too long|too many tokens", re.IGNORECASE)
_BYTES_PER_TOKEN = 4
_ROOM_TO_ANSWER = 2048


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str


class Conversation:
    def __init__(
        self, partner: Partner, terminal: Terminal, system: str | None, sampling: dict[str, Any]
    ) -> None:
        self.system = system
        self.sampling = sampling
        self.turns: list[Turn] = []
        self._partner = partner
        self._terminal = terminal
        self._unanswered: str | None = None
        self._correction = 0  # the last prompt's true length, less its estimate

    async def ask(self, question: str) -> None:
        """What is shown of an answer is remembered. With no answer, the history is unchanged."""
        kept, shown = self._fitting(question), list[str]()
        try:
            while True:
                try:
                    end = await self._show_answer(self._messages(kept, question), shown)
                    break
                except CoreError as error:
                    if shown or not kept or not _TOO_LONG.search(str(error)):
                        raise
                    kept = kept[(len(kept) + 1) // 2 :]
            if end.cut_short:
                self._terminal.note("The answer was cut short by max_tokens or the context's end.")
            elif not shown:
                self._terminal.note("The answer was empty. /retry asks again.")
        finally:
            self._terminal.end_line()
            self._unanswered = None if shown else question
            if shown:
                if lost := len(self.turns) - len(kept):
                    which = "turn was" if lost == 1 else f"{lost} turns were"
                    self._terminal.note(f"The context is full, so the oldest {which} forgotten.")
                self.turns = [*kept, Turn(question, "".join(shown))]

    async def retry(self) -> None:
        before, unanswered = [*self.turns], self._unanswered
        question = self.undo()
        try:
            await self.ask(question)
        finally:
            if self._unanswered:
                self.turns, self._unanswered = before, unanswered

    def undo(self) -> str:
        """Takes the last message back."""
        if not (self._unanswered or self.turns):
            raise CoreError("Nothing has been said yet.")
        question, self._unanswered = self._unanswered or self.turns.pop().question, None
        return question

    def clear(self) -> None:
        self.turns, self._unanswered, self._correction = [], None, 0

    async def _show_answer(self, messages: Messages, shown: list[str]) -> End:
        end = End(False, None)
        async with aclosing(self._partner.answer(messages, self.sampling)) as answer:
            async for event in answer:
                if isinstance(event, End):
                    end = event
                elif isinstance(event, Reasoning):
                    self._terminal.think(event.text)
                elif isinstance(event, Content) and event.text:
                    shown.append(event.text)
                    self._terminal.say(event.text)
        if end.prompt_tokens:
            self._correction = end.prompt_tokens - _estimate(messages)
        return end

    def _fitting(self, question: str) -> list[Turn]:
        """The latest turns that seem to leave room for an answer. A refusal drops more."""
        kept = self.turns
        if context := self._partner.context:
            room = self.sampling.get("max_tokens") or min(context // 4, _ROOM_TO_ANSWER)
            limit = context - room - self._correction
            while kept and _estimate(self._messages(kept, question)) > limit:
                kept = kept[1:]
        return kept

    def _messages(self, turns: list[Turn], question: str) -> Messages:
        said = [("system", self.system)] if self.system else []
        for turn in turns:
            said += [("user", turn.question), ("assistant", turn.answer)]
        return [{"role": role, "content": text} for role, text in [*said, ("user", question)]]


def _estimate(messages: Messages) -> int:
    """In tokens. The keys stand in for the template's markers."""
    return len(str(messages).encode()) // _BYTES_PER_TOKEN
