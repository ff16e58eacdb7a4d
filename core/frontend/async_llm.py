"""The asynchronous Python API, which streams. The HTTP server is built on it."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, NoReturn, Self

from core.engine.commands import Command
from core.frontend.adapters import AdapterRegistry, LoRARequest, LoRARequests
from core.frontend.async_client import AsyncEngineClient
from core.frontend.description import describe_engine
from core.frontend.input_processor import Conversations, InputProcessor, Params, Prompts
from core.frontend.outputs import RequestOutput
from core.frontend.pooling.job import PoolingJob
from core.frontend.pooling.params import PoolingParams, with_truncation
from core.frontend.pooling.processor import PoolingProcessor, ScoreInputs
from core.frontend.rollouts.async_control import AsyncRolloutControl
from core.frontend.rollouts.control import RolloutControl
from core.frontend.rollouts.gate import PauseMode
from core.frontend.rollouts.update_files import Weights
from core.frontend.startup import start_ranks
from core.frontend.stats import Stats
from core.frontend.tools import Tool
from core.plugins.configuration import configure

Stream = AsyncGenerator[RequestOutput, None]


class AsyncLLM:
    """A model that streams its outputs. Its engine runs in child processes, restarted if they fail.

    The constructor blocks until the model is ready. Use the rest from one event loop at a time.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        engine_settings, registry = configure(**settings, **({"model": model} if model else {}))
        self._adapters = AdapterRegistry(engine_settings)
        self._client, assets, self.max_model_len = start_ranks(
            AsyncEngineClient, engine_settings, registry
        )
        self._pool = pool = self._client.pool
        self._close_pool = weakref.finalize(self, pool.close)

        def call(command: Command, keep_as: str | None, forget: Sequence[str]) -> list[Any]:
            return pool.call(command, keep_as, forget).result()

        self._control = RolloutControl(call, pool.close, assets.source, engine_settings, registry)
        self._rollouts = AsyncRolloutControl(self._control, self._client.gate)
        self._source = assets.source
        self.model_name = assets.source.name
        self.tokenizer = assets.tokenizer
        self.chat_template = assets.chat_template.text if assets.chat_template else ""
        self.reasoning_syntax, self.tool_syntax = assets.reasoning_syntax, assets.tool_syntax
        self._input_processor = InputProcessor(assets, engine_settings, self.max_model_len)
        self._pooling = PoolingProcessor(
            assets, engine_settings, self.max_model_len, self._input_processor
        )
        self._close_input_processor = weakref.finalize(self, self._input_processor.close)
        self._adapters.start(call, self.close)

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        priority: int | Sequence[int] = 0,
        lora_request: LoRARequests = None,
    ) -> Stream:
        """Stream what each step adds to the prompts' choices. Closing the stream aborts them.

        An invalid request raises here, before there is a stream. Tokenising a long text, compiling
        a new grammar or loading an adapter makes this call slow, so any thread may make it.
        """
        self.check_health()
        self._pooling.refuse_generation()
        states = self._input_processor.accept(prompts, sampling_params, priority)
        return self._client.stream(self._adapters.apply(states, lora_request))

    def chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        *,
        priority: int | Sequence[int] = 0,
        lora_request: LoRARequests = None,
        **template_options: Any,
    ) -> Stream:
        """Like `generate`, for conversations. It takes the options of `render_chat`."""
        prompts = self._input_processor.chat_prompts(self.render_chat(messages, **template_options))
        return self.generate(prompts, sampling_params, priority=priority, lora_request=lora_request)

    def embed(
        self, prompts: Prompts, pooling_params: PoolingParams | None = None, *, priority: int = 0
    ) -> PoolingJob:
        """As `LLM.embed`, to be awaited. Like `generate`, it raises at once and is thread-safe."""
        self.check_health()
        batch = self._pooling.embed(prompts, with_truncation(pooling_params), priority)
        return PoolingJob(batch, self._client.stream)

    def classify(
        self, prompts: Prompts, pooling_params: PoolingParams | None = None, *, priority: int = 0
    ) -> PoolingJob:
        """As `LLM.classify`, to be awaited."""
        self.check_health()
        batch = self._pooling.classify(prompts, with_truncation(pooling_params), priority)
        return PoolingJob(batch, self._client.stream)

    def score(
        self,
        queries: ScoreInputs,
        documents: ScoreInputs,
        pooling_params: PoolingParams | None = None,
        *,
        priority: int = 0,
    ) -> PoolingJob:
        """As `LLM.score`, to be awaited."""
        self.check_health()
        batch = self._pooling.score(queries, documents, with_truncation(pooling_params), priority)
        return PoolingJob(batch, self._client.stream)

    def render_chat(
        self,
        messages: Conversations,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
    ) -> list[str]:
        """Return each conversation's prompt, special tokens included. Thread-safe."""
        if not self.chat_template:  # an encoder has none, and adding one would not help
            self._pooling.refuse_generation()
        options = (add_generation_prompt, continue_final_message, chat_template_kwargs, tools)
        return self._input_processor.render(messages, *options)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return the token ids of a prompt. Thread-safe."""
        return self._input_processor.encode(text, add_special_tokens)

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Stop serving until `wake_up`. New requests wait.

        Level 0 only stops new requests. Level 1 also releases the memory of the KV cache and the
        weights, and keeps a copy of the weights. Level 2 keeps none. Both need `enable_sleep_mode`.
        By `mode`, running requests are aborted, waited for, or kept to be resumed.
        """
        await self._rollouts.sleep(level, mode)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take back the memory with these tags, "weights" and "kv_cache", or else all of it.

        Requests run again once both are back.
        """
        await self._rollouts.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._control.is_sleeping

    async def update_weights(
        self, weights: Weights, *, partial: bool = False, mode: PauseMode = "wait"
    ) -> int:
        """As `LLM.update_weights`. Running requests first finish on the old weights, or with the
        mode "abort" are ended. New ones wait for the new weights."""
        return await self._rollouts.update_weights(weights, partial, mode)

    async def reset_prefix_cache(self) -> bool:
        """Keep later prompts from reusing anything that is cached now. It always succeeds."""
        await asyncio.to_thread(self._control.reset_prefix_cache)
        return True

    @property
    def takes_images(self) -> bool:
        """Whether prompts may hold images."""
        return self._input_processor.takes_images

    async def add_lora(self, lora_request: LoRARequest) -> None:
        """Load an adapter that stays until it is removed. Requests then need only its name."""
        await asyncio.to_thread(self._adapters.add, lora_request)

    async def remove_lora(self, lora_name: str) -> bool:
        """Unload an adapter, and return whether it was loaded. Its open requests run to the end."""
        return await asyncio.to_thread(self._adapters.remove, lora_name)

    @property
    def loras(self) -> Mapping[str, LoRARequest]:
        """The adapters of `lora_modules` and `add_lora`, by name."""
        return self._adapters.named

    @property
    def ready(self) -> bool:
        """False while the engine sleeps or recovers from a crash. New requests then wait."""
        return self._pool.ready and not self.is_sleeping()

    @property
    def stats(self) -> Stats:
        """Counts and timings. This is a live object, so copy any value that you want to keep."""
        stats = self._client.stats()
        for each in (stats, *stats.replicas):
            each.sleep_state = self._control.sleep_state
            each.ready &= not self.is_sleeping()
        return stats

    def describe(self) -> dict[str, Any]:
        """Report the model's task, the kernels, and each replica's state, restarts and memory plan.

        The result is plain data for people to read, and its keys may change between releases.
        """
        return describe_engine(self._source, self._pool.supervisors)

    def check_health(self) -> None:
        """Raises EngineDeadError if the engine has stopped for good."""
        self._pool.check_health()

    async def watch(self) -> NoReturn:
        """Wait until the engine stops, and then raise EngineDeadError with the cause."""
        await self._client.watch()

    def close(self) -> None:
        """Stop the engine. Open streams raise EngineDeadError."""
        self._close_pool()
        self._control.close()
        self._close_input_processor()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
