"""The two sources of answers for `core chat`: a server, and a model in this process."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Protocol, Self

from core.errors import CoreError, StartupError
from core.parsers import Content, Event, OutputParser, Reasoning
from core.settings import EngineSettings
from core_api.clients.chat.settings import ChatSettings
from core_api.clients.connection import Connection, Model, UnreachableError

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class AnswerEnd:
    """The last event of an answer."""

    cut_short: bool
    prompt_tokens: int | None


AnswerStream = AsyncGenerator[Event | AnswerEnd, None]


class ChatBackend(Protocol):
    """The interface through which a conversation gets its answers."""

    title: str
    context: int | None
    """The model's context length, if it is known."""

    def answer(self, messages: Messages, sampling: Mapping[str, Any]) -> AnswerStream: ...

    async def aclose(self) -> None: ...


class RemoteBackend:
    """Gets answers from an OpenAI-compatible server."""

    def __init__(self, connection: Connection, model: Model, settings: ChatSettings) -> None:
        self.title = f"{model.id} at {connection.url}"
        self.context = model.max_model_len
        self._connection = connection
        variables = settings.chat_template_kwargs or None
        self._fields = {"model": model.id, "chat_template_kwargs": variables}

    @classmethod
    async def connect(cls, url: str, settings: ChatSettings) -> Self:
        connection = Connection(url, settings)
        try:
            model = await connection.find_model(settings.model_name or settings.model)
        except BaseException as error:
            await connection.aclose()
            if isinstance(error, UnreachableError):
                advice = "Start it, name another with --url, or run a model: core chat MODEL"
                raise StartupError(f"{error} {advice}") from None
            raise
        return cls(connection, model, settings)

    async def answer(self, messages: Messages, sampling: Mapping[str, Any]) -> AnswerStream:
        url = f"{self._connection.url}/chat/completions"
        body, usage, reason = {**self._fields, **sampling, "messages": messages}, None, None
        async with aclosing(self._connection.stream(url, body)) as stream:
            async for chunk in stream:
                usage = chunk.usage or usage
                for choice in chunk.choices or ():
                    reason = choice.finish_reason or reason
                    yield Reasoning(choice.reasoning)
                    yield Content(choice.content)
        yield AnswerEnd(reason == "length", usage.prompt_tokens if usage else None)

    async def aclose(self) -> None:
        await self._connection.aclose()


class LocalBackend:
    """Gets answers from an `AsyncLLM` that it starts."""

    def __init__(self, settings: ChatSettings) -> None:
        from core import AsyncLLM

        self._llm = llm = AsyncLLM(**settings.model_dump(include=set(EngineSettings.model_fields)))
        self.title = llm.model_name
        self.context: int | None = llm.max_model_len
        self._variables = settings.chat_template_kwargs
        try:
            self._render([{"role": "user", "content": "Hello"}])  # fails if it has no template
        except BaseException:
            llm.close()
            raise

    async def answer(self, messages: Messages, sampling: Mapping[str, Any]) -> AnswerStream:
        from core import SamplingParams

        prompt, reason = self._render(messages), None
        tokens = self._llm.encode(prompt, add_special_tokens=False)  # the template wrote them
        parser = OutputParser(self._llm.reasoning_syntax, None, prompt, {})
        params = SamplingParams.model_validate({"max_tokens": None, **sampling})
        async with aclosing(self._llm.generate(tokens, params)) as stream:
            async for output in stream:
                for delta in output.outputs:
                    reason = delta.finish_reason
                    for event in parser.push(delta.text):
                        yield event
        if reason == "error":
            raise CoreError("This message stopped the engine each time. The log has the cause.")
        for event in parser.finish():
            yield event
        yield AnswerEnd(reason == "length", len(tokens))

    async def aclose(self) -> None:
        self._llm.close()

    def _render(self, messages: Messages) -> str:
        return self._llm.render_chat(messages, chat_template_kwargs=self._variables)[0]
