import os
import weakref
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, NoReturn, Self

from core.frontend.assets import Assets
from core.frontend.input_processor import Conversations, InputProcessor, Params, Prompts
from core.frontend.output_processor import OutputProcessor
from core.frontend.outputs import RequestOutput
from core.frontend.stats import Stats
from core.frontend.tools import Tool
from core.plugins.choice import platform_of_ranks
from core.plugins.configuration import configure

Stream = AsyncGenerator[RequestOutput, None]


class AsyncLLM:
    """The streaming twin of `LLM`, whose engine runs apart and is restarted if it fails.

    The constructor blocks until the model is ready. Use the rest from one event loop at a time.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        chosen, registry = configure(**settings, **({"model": model} if model else {}))
        platform = platform_of_ranks(registry, chosen)  # before any download
        self._switchboard = OutputProcessor(chosen, registry, platform)
        self._fleet = self._switchboard.fleet
        self._finalizer = weakref.finalize(self, self._fleet.close)
        try:
            assets = Assets.load(chosen, registry)
            self.max_model_len = self._fleet.start(assets.source)
        except BaseException:
            self._finalizer()
            raise
        self.model_name = assets.source.name
        self.tokenizer = assets.tokenizer
        self.chat_template = assets.chat_template.text if assets.chat_template else ""
        self.reasoning_syntax, self.tool_syntax = assets.reasoning_syntax, assets.tool_syntax
        self._input_processor = InputProcessor(assets, chosen, self.max_model_len)
        self._close_intake = weakref.finalize(self, self._input_processor.close)

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, priority: int | Sequence[int] = 0
    ) -> Stream:
        """Stream what each step adds to the prompts' choices. Closing the stream aborts them.

        An invalid request raises here, before there is a stream. A long text or a new grammar
        makes this slow, so it may be called from any thread.
        """
        self.check_health()
        return self._switchboard.stream(
            self._input_processor.accept(prompts, sampling_params, priority)
        )

    def chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        *,
        priority: int | Sequence[int] = 0,
        **template_options: Any,
    ) -> Stream:
        """`generate` for conversations, with the options of `render_chat`."""
        prompts = self._input_processor.chat_prompts(self.render_chat(messages, **template_options))
        return self.generate(prompts, sampling_params, priority=priority)

    def render_chat(
        self,
        messages: Conversations,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
    ) -> list[str]:
        """The prompt for each conversation, special tokens included. For any thread."""
        options = (add_generation_prompt, continue_final_message, chat_template_kwargs, tools)
        return self._input_processor.render(messages, *options)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids of a prompt. May be called from any thread."""
        return self._input_processor.encode(text, add_special_tokens)

    @property
    def ready(self) -> bool:
        """False while the engine restarts. Requests are still taken, and wait."""
        return self._fleet.ready

    @property
    def stats(self) -> Stats:
        """Counts and timings. Read them at once: the same object is brought up to date later."""
        return self._switchboard.stats()

    def check_health(self) -> None:
        """Raises EngineDeadError if the engine has stopped for good."""
        self._fleet.check()

    async def watch(self) -> NoReturn:
        """Wait until the engine stops, and then raise EngineDeadError with the cause."""
        await self._switchboard.watch()

    def close(self) -> None:
        """Stop the engine. Open streams raise EngineDeadError."""
        self._finalizer()
        self._close_intake()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
