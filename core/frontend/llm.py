import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from rich.console import Console
from rich.progress import Progress

from core.engine.engine import Engine
from core.engine.rendezvous import Rendezvous
from core.engine.start import start_rank
from core.errors import EngineDeadError
from core.frontend.assets import Assets
from core.frontend.input_processor import Conversations, InputProcessor, Params, Prompts
from core.frontend.outputs import RequestOutput
from core.frontend.remote import RemoteEngine
from core.frontend.request_state import RequestState
from core.frontend.tools import Tool
from core.parallel.layout import ALONE, ParallelLayout
from core.plugins.choice import platform_of_ranks
from core.plugins.configuration import configure


class LLM:
    """A model that runs in this process, or with several ranks in others. Takes `core serve`'s
    engine flags as keywords."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        chosen, registry = configure(**settings, **({"model": model} if model else {}))
        platform = platform_of_ranks(registry, chosen)  # before any download
        self._engine: Engine | RemoteEngine | None
        if (
            layout := ParallelLayout.of(chosen)
        ).world == 1 and not chosen.distributed_executor_backend:
            assets = Assets.load(chosen, registry)
            self._engine = start_rank(
                chosen, assets.source, registry, Rendezvous(layout), ALONE
            ).lead()
            self.max_model_len = self._engine.max_model_len
        else:
            self._engine = remote = RemoteEngine(chosen, registry, platform)
            close = weakref.finalize(self, remote.close)
            try:
                assets = Assets.load(chosen, registry)
                self.max_model_len = remote.start(assets.source)
            except BaseException:
                close()
                raise
        self._tokenizer = assets.tokenizer
        self._input_processor = InputProcessor(assets, chosen, self.max_model_len)
        # The loop has a thread of its own, where no Ctrl-C can land between two halves of a step.
        self._thread = ThreadPoolExecutor(1, "core-engine")

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        priority: int | Sequence[int] = 0,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue each prompt, as one batch. Outputs come in the order of the prompts.

        A lower `priority` runs sooner. `use_tqdm` shows progress on a terminal.
        """
        generations = self._input_processor.accept(prompts, sampling_params, priority)
        given_up, show_progress = threading.Event(), use_tqdm and sys.stderr.isatty()
        try:
            self._thread.submit(self._run, generations, given_up, show_progress).result()
        finally:
            given_up.set()
        return [generation.take() for generation in generations]

    def chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        priority: int | Sequence[int] = 0,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        options = (add_generation_prompt, continue_final_message, chat_template_kwargs, tools)
        prompts = self._input_processor.chat_prompts(
            self._input_processor.render(messages, *options)
        )
        return self.generate(prompts, sampling_params, priority=priority, use_tqdm=use_tqdm)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer, or None if there is none."""
        return self._tokenizer and self._tokenizer.pretrained

    def close(self) -> None:
        """Free the weights and the cache."""
        engine, self._engine = self._engine, None
        self._input_processor.close()
        if engine:
            self._thread.submit(engine.close).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self, generations: list[RequestState], given_up: threading.Event, show_progress: bool
    ) -> None:
        if (engine := self._engine) is None:
            raise EngineDeadError("This LLM was closed. Create another.")
        owners = {request.id: each for each in generations for request in each.requests}
        progress = Progress(console=Console(stderr=True), transient=True)
        bar = progress.add_task("Generating", total=len(owners))
        try:
            if show_progress:
                progress.start()
            engine.add([request for each in generations for request in each.requests])
            while engine.busy and not given_up.is_set():
                for update in engine.step():
                    stopped = owners[update.id].apply(update)
                    if stopped:
                        engine.abort([update.id])
                    if stopped or update.finish_reason:
                        progress.advance(bar)
        finally:  # so that an interrupted call leaves nothing behind for the next
            engine.abort(owners)
            if show_progress:
                progress.stop()
