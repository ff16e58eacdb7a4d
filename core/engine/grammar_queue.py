"""Requests whose grammars are being compiled, on threads that no step waits for."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from core.messages import EngineRequest, GrammarVocabulary

if TYPE_CHECKING:
    from core.scheduler.grammar import GrammarCompiler, GrammarMatcher

_IDLE_WAIT = 0.005


class GrammarQueue:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2, "core-grammars")
        self._compiler: Future[GrammarCompiler] | None = None
        self._pending: dict[int, tuple[EngineRequest, Future[GrammarMatcher]]] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, request: EngineRequest) -> None:
        if request.lexicon and not self._compiler:
            self._compiler = self._threads.submit(_compiler, request.lexicon)
        self._pending[request.id] = request, self._threads.submit(self._guide, request)

    def abort(self, request_id: int) -> None:
        if entry := self._pending.pop(request_id, None):
            entry[1].cancel()

    def take(self, idle: bool) -> list[tuple[EngineRequest, "GrammarMatcher"]]:
        """Those that are ready. An `idle` engine waits a moment, and so does not spin."""
        if idle:
            wait([future for _, future in self._pending.values()], _IDLE_WAIT, FIRST_COMPLETED)
        done = [key for key, (_, future) in self._pending.items() if future.done()]
        return [(request, future.result()) for request, future in map(self._pending.pop, done)]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _guide(self, request: EngineRequest) -> "GrammarMatcher":
        assert self._compiler
        return self._compiler.result().guide(request.grammar, request.progress.output)


def _compiler(lexicon: GrammarVocabulary) -> "GrammarCompiler":
    from core.scheduler.grammar import GrammarCompiler

    return GrammarCompiler(lexicon)
