"""The chat history, which is trimmed to fit the model's context."""

import re
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from core.errors import CoreError
from core.parsers import Content, Reasoning
from core_api.clients.chat.backends import AnswerEnd, ChatBackend, Messages
from core_api.clients.chat.terminal import Terminal

# Servers share no status or error code for a full context, so match on the message.
_TOO_LONG = re.compile(r"context[ _](length|size|window)|too long|too many tokens", re.IGNORECASE)
_BYTES_PER_TOKEN = 4
_ROOM_TO_ANSWER = 2048


@dataclass(frozen=True)
class Turn:
    """A user's message, with the answer to it."""

    question: str
    answer: str


class Conversation:
    """Holds the history and sampling options, asks the backend, and shows its answers."""

    def __init__(
        self, backend: ChatBackend, terminal: Terminal, system: str | None, sampling: dict[str, Any]
    ) -> None:
        self.system = system
        self.sampling = sampling
        self.turns: list[Turn] = []
        self._backend = backend
        self._terminal = terminal
        self._unanswered: str | None = None
        self._estimate_error = 0  # the last prompt's true length minus its estimate

    async def ask(self, question: str) -> None:
        """Show the answer. The turn enters the history only if some of it was shown."""
        kept, shown = self._turns_that_fit(question), list[str]()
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
        """Remove the last user message, with its answer, and return the message."""
        if not (self._unanswered or self.turns):
            raise CoreError("Nothing has been said yet.")
        question, self._unanswered = self._unanswered or self.turns.pop().question, None
        return question

    def clear(self) -> None:
        self.turns, self._unanswered, self._estimate_error = [], None, 0

    async def _show_answer(self, messages: Messages, shown: list[str]) -> AnswerEnd:
        end = AnswerEnd(False, None)
        async with aclosing(self._backend.answer(messages, self.sampling)) as answer:
            async for event in answer:
                if isinstance(event, AnswerEnd):
                    end = event
                elif isinstance(event, Reasoning):
                    self._terminal.show_reasoning(event.text)
                elif isinstance(event, Content) and event.text:
                    shown.append(event.text)
                    self._terminal.show_answer(event.text)
        if end.prompt_tokens:
            self._estimate_error = end.prompt_tokens - _estimate_tokens(messages)
        return end

    def _turns_that_fit(self, question: str) -> list[Turn]:
        """Return the latest turns that, by estimate, leave room for an answer."""
        kept = self.turns
        if context := self._backend.context:
            room = self.sampling.get("max_tokens") or min(context // 4, _ROOM_TO_ANSWER)
            limit = context - room - self._estimate_error
            while kept and _estimate_tokens(self._messages(kept, question)) > limit:
                kept = kept[1:]
        return kept

    def _messages(self, turns: list[Turn], question: str) -> Messages:
        pairs = [("system", self.system)] if self.system else []
        for turn in turns:
            pairs += [("user", turn.question), ("assistant", turn.answer)]
        return [{"role": role, "content": text} for role, text in [*pairs, ("user", question)]]


def _estimate_tokens(messages: Messages) -> int:
    """Estimate a prompt's length. The dicts' keys stand in for the template's markers."""
    return len(str(messages).encode()) // _BYTES_PER_TOKEN
