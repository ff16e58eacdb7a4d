import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from core import log
from core.errors import EngineDeadError
from core.frontend.assets import Assets
from core.frontend.generation import Generation
from core.frontend.intake import Conversations, Intake, Params, PromptDict, Prompts
from core.frontend.outputs import RequestOutput
from core.plugins import PlatformEntry, Registry
from core.plugins.choice import platform_of_ranks
from core.scheduler.messages import Update
from core.settings import EngineSettings
from core.supervision.fleet import Fleet

Stream = AsyncGenerator[RequestOutput, None]


@dataclass(eq=False)
class _Reader:
    """One call's consumer. While it is slow, its news merges in the generations."""

    wake: asyncio.Event = field(default_factory=asyncio.Event)
    ready: dict[Generation, None] = field(default_factory=dict)


class _Switchboard:
    """Hands each of the engine's updates to the call that waits for it."""

    def __init__(
        self, settings: EngineSettings, registry: Registry, platform: PlatformEntry
    ) -> None:
        self.routes: dict[int, tuple[Generation, _Reader]] = {}
        self.readers: set[_Reader] = set()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.fleet = Fleet(settings, registry, platform, self._hand_over)

    def listen(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.fleet.check()

    def _hand_over(self, updates: list[Update]) -> None:
        if self.loop:
            with suppress(RuntimeError):  # the loop has closed, and its readers with it
                self.loop.call_soon_threadsafe(self._deliver, updates)

    def _deliver(self, updates: list[Update]) -> None:
        stopped = []
        for update in updates:
            if route := self.routes.get(update.id):
                generation, reader = route
                if generation.apply(update):
                    stopped.append(update.id)
                if generation.has_news:
                    reader.ready[generation] = None
                    reader.wake.set()
        self.fleet.abort(stopped)
        if self.fleet.failure:
            for reader in self.readers:
                reader.wake.set()


class AsyncLLM:
    """The streaming twin of `LLM`, whose engine runs apart and is restarted if it fails.

    The constructor blocks until the model is ready. Use the rest from one event loop at a time.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        chosen = EngineSettings.create(**settings, **({"model": model} if model else {}))
        log.configure(chosen.log_level)
        registry = Registry.discover()
        platform = platform_of_ranks(registry, chosen)  # before any download
        self._router = _Switchboard(chosen, registry, platform)
        self._fleet = self._router.fleet
        self._finalizer = weakref.finalize(self, self._fleet.close)
        try:
            assets = Assets.load(chosen, registry)
            self.max_model_len = self._fleet.start(assets.source)
        except BaseException:
            self.close()
            raise
        self.model_name = assets.source.name
        self.tokenizer = assets.tokenizer
        self._intake = Intake(assets, chosen, self.max_model_len)

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, priority: int | Sequence[int] = 0
    ) -> Stream:
        """Stream what each step adds to the prompts' choices. Closing the stream aborts them.

        An invalid request raises here, before there is a stream.
        """
        self.check_health()
        return self._stream(self._intake.accept(prompts, sampling_params, priority))

    def chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        *,
        priority: int | Sequence[int] = 0,
        **template_options: Any,
    ) -> Stream:
        """`generate` for conversations, with the options of `render_chat`."""
        prompts = self.render_chat(messages, **template_options)
        return self.generate(prompts, sampling_params, priority=priority)

    def render_chat(
        self,
        messages: Conversations,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PromptDict]:
        """The prompt for each conversation. May be called from any thread."""
        return self._intake.render(
            messages, add_generation_prompt, continue_final_message, chat_template_kwargs
        )

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids of a prompt. May be called from any thread."""
        return self._intake.encode(text, add_special_tokens)

    @property
    def ready(self) -> bool:
        """False while the engine restarts. Requests are still taken, and wait."""
        return self._fleet.ready

    def check_health(self) -> None:
        """Raises EngineDeadError if the engine has stopped for good."""
        self._fleet.check()

    async def watch(self) -> NoReturn:
        """Wait until the engine stops, and then raise EngineDeadError with the cause."""
        self._router.listen()
        self._router.readers.add(reader := _Reader())
        try:
            await reader.wake.wait()
        finally:
            self._router.readers.discard(reader)
        raise EngineDeadError(self._fleet.failure)

    def close(self) -> None:
        """Stop the engine. Open streams raise EngineDeadError."""
        self._finalizer()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _stream(self, generations: list[Generation]) -> Stream:
        self._router.listen()
        router, reader = self._router, _Reader()
        routes = {r.id: (each, reader) for each in generations for r in each.requests}
        router.routes |= routes
        router.readers.add(reader)
        try:
            self._fleet.add(request for each in generations for request in each.requests)
            remaining = len(generations)
            while remaining:
                while not reader.ready:
                    self.check_health()
                    reader.wake.clear()
                    await reader.wake.wait()
                generation = next(iter(reader.ready))
                del reader.ready[generation]
                output = generation.take()
                remaining -= output.finished
                yield output
        finally:
            router.readers.discard(reader)
            for request_id in routes:
                del router.routes[request_id]
            self._fleet.abort(i for each in generations for i in each.unfinished)
