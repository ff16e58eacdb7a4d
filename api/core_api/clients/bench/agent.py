"""The `agent` dataset: conversations that grow by an answer and a tool result in every turn."""

import math
import random
from dataclasses import dataclass

from core.errors import StartupError
from core_api.clients.bench.datasets import WORDS, Sample, fresh_words
from core_api.clients.bench.prompt_file import Messages
from core_api.clients.bench.settings import ServeBenchSettings

OUTPUT_LEN = 64

_TAG_WORDS = 4
_SIGMA = 0.75
"""Tool results and pauses are log-normal: most are short, and a few are several times the mean."""
_MOST_TIMES_THE_MEAN = 4


@dataclass(frozen=True)
class Turn:
    """What the client adds to a conversation before one request."""

    pause: float
    """The seconds since the last answer, in which a tool ran."""
    words: list[str]
    """The task in the first turn, and a tool's result in the others."""


@dataclass(frozen=True)
class Conversation:
    """The client's side of one conversation. The server supplies the answers."""

    system: str
    turns: list[Turn]
    output_len: int

    def sample(self, answers: list[str], chat: bool) -> Sample[str | Messages]:
        """The request that follows these answers.

        A tool's result is a user message, since not every chat template has a `tool` role.
        """
        messages: Messages = [{"role": "system", "content": self.system}]
        for turn, answer in zip(self.turns, [*answers, None], strict=False):
            messages.append({"role": "user", "content": "".join(turn.words)})
            if answer is not None:
                messages.append({"role": "assistant", "content": answer})
        prompt = messages if chat else "".join(message["content"] for message in messages)
        return Sample(prompt, self.output_len)


class AgentDataset:
    """Makes conversations that share a system prompt. The seed decides all but their tag."""

    def __init__(self, settings: ServeBenchSettings) -> None:
        self._settings = settings
        self._output_len = settings.output_len or settings.random_output_len or OUTPUT_LEN
        rng = random.Random(settings.seed)
        self._system = "".join(rng.choices(WORDS, k=settings.agent_system_len - _TAG_WORDS))
        self._turns = [self._draw_turns(rng) for _ in range(settings.agent_conversations)]

    def check_fit(self, context: int | None) -> None:
        longest = max(sum(len(turn.words) for turn in turns) for turns in self._turns)
        longest += self._settings.agent_system_len + self._settings.agent_turns * self._output_len
        if context and longest > context:
            raise StartupError(
                f"The longest conversation would reach {longest} tokens, but the context holds "
                f"{context}. Lower --agent-turns, --agent-system-len or --agent-tool-result-len."
            )

    def conversations(self) -> list[Conversation]:
        """Each call has a new tag, and so meets a cold cache, unless --agent-tag fixes it."""
        tag = fresh_words(_TAG_WORDS)
        if self._settings.agent_tag is not None:
            tag = random.Random(self._settings.agent_tag).choices(WORDS, k=_TAG_WORDS)
        system = "".join(tag) + self._system
        return [Conversation(system, turns, self._output_len) for turns in self._turns]

    def _draw_turns(self, rng: random.Random) -> list[Turn]:
        settings = self._settings
        turns = [Turn(0, rng.choices(WORDS, k=settings.agent_task_len))]
        for _ in range(settings.agent_turns - 1):
            length = math.ceil(_around(settings.agent_tool_result_len, rng))
            turns.append(Turn(_around(settings.agent_pause, rng), rng.choices(WORDS, k=length)))
        return turns


def _around(mean: float, rng: random.Random) -> float:
    return mean * min(rng.lognormvariate(-(_SIGMA**2) / 2, _SIGMA), _MOST_TIMES_THE_MEAN)
