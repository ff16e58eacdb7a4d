"""The synchronous Python API, for offline batches."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from rich.console import Console
from rich.progress import Progress

from core.engine.commands import Command
from core.engine.engine import Engine
from core.engine.rendezvous import Rendezvous
from core.engine.start import start_worker
from core.errors import EngineDeadError, InvalidRequestError
from core.frontend.adapters import AdapterRegistry, LoRARequests
from core.frontend.assets import Assets
from core.frontend.input_processor import Conversations, InputProcessor, Params, Prompts
from core.frontend.output_processor import OutputProcessor
from core.frontend.outputs import RequestOutput
from core.frontend.params import SamplingParams
from core.frontend.pooling.outputs import PoolingRequestOutput
from core.frontend.pooling.params import PoolingParams, with_truncation
from core.frontend.pooling.processor import PoolingBatch, PoolingProcessor, ScoreInputs
from core.frontend.request_state import RequestState
from core.frontend.rollouts.control import RolloutControl
from core.frontend.rollouts.gate import PauseMode, check_mode
from core.frontend.rollouts.update_files import Weights
from core.frontend.startup import start_ranks
from core.frontend.sync_client import SyncEngineClient
from core.frontend.tools import Tool
from core.parallel.layout import ALONE, ParallelLayout
from core.plugins.choice import platform_of_ranks
from core.plugins.configuration import configure

_UNSUPPORTED_OPTIONS = {
    "lora_request": "A pooling model takes no adapters. Merge it into the model.",
    "mm_processor_kwargs": "They apply to every prompt. Give them to LLM(...).",
    "tokenization_kwargs": "Tokenise with get_tokenizer(), and pass the token ids.",
    "chat_template_content_format": "Core learns from the template whether it takes text or parts.",
}


def _refuse_unsupported(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in _UNSUPPORTED_OPTIONS:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        if value and value not in ("auto", "string"):
            raise InvalidRequestError(f"{name}: {_UNSUPPORTED_OPTIONS[name]}", name)


class LLM:
    """A model that generates for a batch of prompts at a time.

    It takes `core serve`'s engine flags as keywords. With one rank, the engine runs in this
    process. With several, it runs in supervised child processes.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        engine_settings, registry = configure(**settings, **({"model": model} if model else {}))
        self._engine: Engine | SyncEngineClient | None
        self._adapters = AdapterRegistry(engine_settings)
        layout = ParallelLayout.of(engine_settings)
        if layout.world == 1 and not engine_settings.distributed_executor_backend:
            platform_of_ranks(registry, engine_settings)  # fails before any download
            assets = Assets.load(engine_settings, registry)
            worker = start_worker(
                engine_settings, assets.source, registry, Rendezvous(layout), ALONE
            )
            self._engine = worker.make_engine()
            self.max_model_len = self._engine.max_model_len
            refusal = worker.meta_model.planned.image_refusal
            assets.images.on_engine_start(self.max_model_len, refusal)
        else:
            self._engine, assets, self.max_model_len = start_ranks(
                SyncEngineClient, engine_settings, registry
            )
            weakref.finalize(self, self._engine.close)
        self._settings, self._registry = engine_settings, registry
        self._tokenizer, self._defaults = assets.tokenizer, assets.defaults
        self._other_template: tuple[str, InputProcessor] | None = None
        this = weakref.proxy(self)  # so that dropping an LLM frees it at once
        self._control = RolloutControl(
            lambda *call: this._call_ranks(*call),
            lambda _: this._engine.close(),
            *(assets.source, engine_settings, registry),
        )
        self._input_processor = InputProcessor(assets, engine_settings, self.max_model_len)
        self._pooling = PoolingProcessor(
            assets, engine_settings, self.max_model_len, self._input_processor
        )
        self._output_processor = OutputProcessor()
        # Ctrl-C is raised in the main thread, so on this one it cannot interrupt a step halfway.
        self._thread = ThreadPoolExecutor(1, "core-engine")
        self._adapters.start(lambda *command: this._call(*command), self.close)

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        priority: int | Sequence[int] | None = 0,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """Continue each prompt, as one batch. Outputs come in the order of the prompts.

        A lower `priority` runs sooner. `use_tqdm` shows progress on a terminal. `lora_request` is
        one adapter, or one or None for each prompt. vLLM's other options are accepted only as None.
        """
        _refuse_unsupported(vllm_options)
        self._pooling.refuse_generation()
        states = self._input_processor.accept(
            prompts, sampling_params, 0 if priority is None else priority
        )
        self._complete(self._adapters.apply(states, lora_request), use_tqdm)
        return [state.take() for state in states]

    def chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        priority: int | Sequence[int] | None = 0,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        lora_request: LoRARequests = None,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them.

        `chat_template` replaces the model's for this call.
        """
        _refuse_unsupported(vllm_options)
        self._pooling.refuse_generation()
        processor = self._with_template(chat_template) if chat_template else self._input_processor
        options = (add_generation_prompt, continue_final_message, chat_template_kwargs, tools)
        prompts = processor.chat_prompts(processor.render(messages, *options))
        return self.generate(
            prompts,
            sampling_params,
            priority=priority,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
        )

    def embed(
        self,
        prompts: Prompts,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        **vllm_options: Any,
    ) -> list[PoolingRequestOutput]:
        """Return each prompt's `outputs.embedding`, in order."""
        _refuse_unsupported(vllm_options)
        params = with_truncation(pooling_params, truncate_prompt_tokens)
        return self._pool(self._pooling.embed(prompts, params), use_tqdm)

    def classify(
        self,
        prompts: Prompts,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        **vllm_options: Any,
    ) -> list[PoolingRequestOutput]:
        """Return each prompt's `outputs.probs` and `outputs.label`, in order."""
        _refuse_unsupported(vllm_options)
        params = with_truncation(pooling_params, truncate_prompt_tokens)
        return self._pool(self._pooling.classify(prompts, params), use_tqdm)

    def score(
        self,
        queries: ScoreInputs,
        documents: ScoreInputs,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        **vllm_options: Any,
    ) -> list[PoolingRequestOutput]:
        """Return each document's `outputs.score`, against one query or against one for each."""
        _refuse_unsupported(vllm_options)
        params = with_truncation(pooling_params, truncate_prompt_tokens)
        return self._pool(self._pooling.score(queries, documents, params), use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """Return parameters that hold the model's defaults, for the caller to change."""
        return SamplingParams(**self._defaults)

    def reset_prefix_cache(self) -> bool:
        """Keep later prompts from reusing anything that is cached now. It always succeeds."""
        self._thread.submit(self._control.reset_prefix_cache).result()
        return True

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Stop serving until `wake_up`.

        Level 0 only stops new requests. Level 1 also releases the memory of the KV cache and the
        weights, and keeps a copy of the weights. Level 2 keeps none. Both need `enable_sleep_mode`.
        No request runs between calls of `generate`, so `mode` makes no difference.
        """
        check_mode(mode)
        self._thread.submit(self._control.sleep, level).result()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take back the memory with these tags, "weights" and "kv_cache", or else all of it.

        Requests run again once both are back.
        """
        self._thread.submit(self._control.wake_up, tags).result()

    def is_sleeping(self) -> bool:
        return self._control.is_sleeping

    def update_weights(self, weights: Weights, *, partial: bool = False) -> int:
        """Replace the weights on every rank, reset the prefix cache, and return the new version.

        `weights` is a checkpoint's folder, a `state_dict()`, or pairs of a name and a tensor. They
        must be the whole model's, unless `partial`. A bad update raises, and changes nothing.
        """
        files = self._control.open(weights)  # on this thread, where a generator expects to run
        return self._thread.submit(
            lambda: self._control.apply(self._control.stage(files, partial))
        ).result()

    def get_tokenizer(self) -> Any:
        """Return the transformers tokenizer, or None if there is none."""
        return self._tokenizer and self._tokenizer.for_callers

    def close(self) -> None:
        """Free the weights and the cache."""
        engine, self._engine = self._engine, None
        self._input_processor.close()
        if engine:
            self._thread.submit(engine.close).result()
        self._control.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self, command: Command, keep_as: str | None = None, forget: Sequence[str] = ()
    ) -> list[Any]:
        """Run a command on every rank, as `ReplicaPool.call` does, and wait for the results."""
        return self._thread.submit(self._call_ranks, command, keep_as, forget).result()

    def _call_ranks(
        self, command: Command, keep_as: str | None, forget: Sequence[str]
    ) -> list[Any]:
        """The part of `_call` that runs on the engine's thread."""
        if (engine := self._engine) is None:
            raise EngineDeadError("This LLM was closed. Create another.")
        if isinstance(engine, SyncEngineClient):
            return engine.pool.call(command, keep_as, forget).result()
        # Any steps are those of an interrupted call, whose outputs nobody wants.
        engine.finish_steps(command.waits_for_loads)
        return [engine.call(command).result()]

    def _with_template(self, template: str) -> InputProcessor:
        """A processor that only renders. It has its own tokenizer, which learns from a template."""
        if not self._other_template or self._other_template[0] != template:
            changes = {"chat_template": template, "load_format": "dummy"}
            settings = self._settings.model_copy(update=changes)
            assets = Assets.load(settings, self._registry)
            self._other_template = template, InputProcessor(assets, settings, self.max_model_len)
        return self._other_template[1]

    def _pool(self, batch: PoolingBatch, use_tqdm: bool) -> list[PoolingRequestOutput]:
        self._complete(batch.states, use_tqdm)
        return batch.outputs()

    def _complete(self, states: list[RequestState], use_tqdm: bool) -> None:
        """Run these prompts to their end, on the engine's thread."""
        cancelled, show_progress = threading.Event(), use_tqdm and sys.stderr.isatty()
        try:
            self._thread.submit(self._run, states, cancelled, show_progress).result()
        finally:
            cancelled.set()

    def _run(
        self, states: list[RequestState], cancelled: threading.Event, show_progress: bool
    ) -> None:
        if (engine := self._engine) is None:
            raise EngineDeadError("This LLM was closed. Create another.")
        self._control.check_awake()
        self._control.add_salt(states)
        processor = self._output_processor
        requests = processor.add(states)
        progress = Progress(console=Console(stderr=True), transient=True)
        bar = progress.add_task("Generating", total=len(requests))
        try:
            if show_progress:
                progress.start()
            engine.add(requests)
            # The engine may still have steps in flight after the last request has finished.
            while (processor.num_unfinished or engine.busy) and not cancelled.is_set():
                if stopped := processor.process(engine.step(), time.monotonic()):
                    engine.abort(stopped)
                if show_progress:
                    progress.update(bar, completed=len(requests) - processor.num_unfinished)
        finally:  # so that an interrupted call leaves nothing behind for the next
            engine.abort(processor.abort(request.id for request in requests))
            if show_progress:
                progress.stop()
