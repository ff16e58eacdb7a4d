"""Checks that a grammar compiles, in a child process, before the engine sees it.

A long chain of rules overflows the compiler's stack, and some short regular expressions keep it
busy for minutes. Neither may happen in the engine or in the server.
"""

import hashlib
import json
import resource
import signal
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec

from core.errors import summarize
from core.ipc.channels import Channel
from core.ipc.process import Child, connect_to_parent, describe_exit
from core.messages import GrammarVocabulary

_COMPILE_SECONDS = 10.0
_START_SECONDS = 120.0
_MAX_CACHED_RESULTS = 256
_STACK_BYTES = 1 << 20  # an eighth of an engine thread's stack, which leaves a margin
_HEAP_BYTES = 4 << 30
_OWN_FAULTS = (signal.SIGSEGV, signal.SIGABRT)  # the compiler's stack overflowed, or its heap did


class Validation(msgspec.Struct):
    """The result of compiling one grammar."""

    error: str = ""
    """Why the grammar cannot be used. Empty if it can."""
    lark: str | None = None
    """The grammar in Lark, if it came in GBNF."""


class GrammarValidator:
    """Compiles grammars in child processes, with a time limit, and caches the results."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._vocabulary = vocabulary
        # Each thread keeps its own child, since a child dies with the thread that started it.
        # There are two, so that one slow grammar does not delay the others.
        self._threads = ThreadPoolExecutor(2, "core-grammar-validator")
        self._children: dict[int, Child[Validation]] = {}
        self._results: OrderedDict[bytes, Future[Validation]] = OrderedDict()
        self._lock = threading.Lock()

    def validate(self, grammar: dict[str, Any]) -> Validation:
        """Block until the result is known. Thread-safe; equal grammars are compiled once.

        Raises OSError if the host is at fault, and then remembers nothing.
        """
        text = json.dumps(grammar, allow_nan=False)
        digest = hashlib.sha256(text.encode()).digest()
        with self._lock:
            future = self._results.pop(digest, None) or self._threads.submit(
                self._compile_in_child, text
            )
            self._results[digest] = future
            if len(self._results) > _MAX_CACHED_RESULTS:
                self._results.popitem(last=False)
        try:
            return future.result()
        except OSError as error:  # a time-out among them, since the machine may just be busy
            with self._lock:
                self._results.pop(digest, None)
            if not isinstance(error, TimeoutError):
                raise
            return Validation(f"it did not compile within {_COMPILE_SECONDS:g} s")

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _compile_in_child(self, grammar: str) -> Validation:
        thread = threading.get_ident()
        reused, compiling = thread in self._children, False
        if not reused:
            self._children[thread] = Child[Validation](__name__, Validation)
        child = self._children[thread]
        try:
            if not reused:
                child.channel.send(self._vocabulary)
                if (start := child.channel.receive(_START_SECONDS)).error:
                    self._children.pop(thread).stop()
                    return start
            compiling = True
            child.channel.send(grammar)
            return child.channel.receive(_COMPILE_SECONDS)
        except TimeoutError:
            self._children.pop(thread).stop()
            raise
        except EOFError:
            status = child.exit_status()
            self._children.pop(thread).stop()
        if reused:  # it may have died earlier, or of what earlier grammars left behind
            return self._compile_in_child(grammar)
        if compiling and -status in _OWN_FAULTS:
            return Validation("it is too large, or its parts refer to each other too deeply")
        raise ChildProcessError(f"the process that checks grammars {describe_exit(status)}")


def _serve(channel: Channel[GrammarVocabulary | str]) -> None:
    """The child's main loop: receive the vocabulary, then answer one grammar at a time."""
    from llguidance.gbnf_to_lark import any_to_lark

    from core.scheduler.grammar import GrammarCompiler

    def validate(grammar: dict[str, Any]) -> Validation:
        given = lark = grammar.get("lark_grammar")
        if given is not None:
            try:
                lark = grammar["lark_grammar"] = any_to_lark(given)
            except Exception as error:  # it raises nothing more specific
                return Validation(summarize(error)[:300])
        problem = compiler.matcher(json.dumps({"grammars": [grammar]}), []).error
        return Validation(problem) if problem else Validation(lark=None if lark == given else lark)

    vocabulary = channel.receive()
    assert isinstance(vocabulary, GrammarVocabulary)
    try:
        compiler = GrammarCompiler(vocabulary)
    except ValueError as error:
        channel.send(
            Validation(f"llguidance cannot read this model's tokenizer: {summarize(error)}")
        )
        return
    channel.send(Validation())
    while isinstance(text := channel.receive(), str):
        channel.send(validate(json.loads(text)))


if __name__ == "__main__":
    import contextlib
    import faulthandler

    parent = connect_to_parent(GrammarVocabulary | str)
    faulthandler.disable()  # a crash only means a bad grammar: write no trace and no core file
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_HEAP_BYTES, _HEAP_BYTES))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as small_stack, contextlib.suppress(EOFError):
        small_stack.submit(_serve, parent).result()
