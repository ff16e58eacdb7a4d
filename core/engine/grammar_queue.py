from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from core.messages import EngineRequest, GrammarVocabulary

if TYPE_CHECKING:
    from core.scheduler.grammar import GrammarCompiler, GrammarMatcher

_IDLE_WAIT = 0.005


class GrammarQueue:
    """Holds requests while their grammars compile, on threads that no step waits for."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2, "core-grammars")
        self._compiler: Future[GrammarCompiler] | None = None
        self._pending: dict[int, tuple[EngineRequest, Future[GrammarMatcher]]] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, request: EngineRequest) -> None:
        if request.vocabulary and not self._compiler:
            self._compiler = self._threads.submit(_make_compiler, request.vocabulary)
        self._pending[request.id] = request, self._threads.submit(self._compile, request)

    def abort(self, request_id: int) -> None:
        if pending := self._pending.pop(request_id, None):
            pending[1].cancel()

    def take_ready(self, idle: bool) -> list[tuple[EngineRequest, "GrammarMatcher"]]:
        """Remove and return the requests that can run. An `idle` engine waits a moment for one,
        so that it does not spin."""
        if idle:
            wait([future for _, future in self._pending.values()], _IDLE_WAIT, FIRST_COMPLETED)
        done = [key for key, (_, future) in self._pending.items() if future.done()]
        return [(request, future.result()) for request, future in map(self._pending.pop, done)]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, request: EngineRequest) -> "GrammarMatcher":
        assert self._compiler
        return self._compiler.result().matcher(request.grammar, request.resume.output)


def _make_compiler(vocabulary: GrammarVocabulary) -> "GrammarCompiler":
    from core.scheduler.grammar import GrammarCompiler

    return GrammarCompiler(vocabulary)
