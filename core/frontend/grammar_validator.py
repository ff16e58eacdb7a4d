"""Compiles each new grammar in a child process first. A long chain of rules overflows the
compiler's stack, and some short regular expressions keep it busy for minutes."""

import hashlib
import json
import resource
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec

from core.errors import summarize
from core.ipc.channels import Channel
from core.ipc.process import Child, connect_to_parent
from core.messages import GrammarVocabulary

DEADLINE = 10.0
_START_DEADLINE = 120.0
_REMEMBERED = 256
_STACK_BYTES = 1 << 20  # an eighth of what the engine's threads have
_HEAP_BYTES = 4 << 30


class Validation(msgspec.Struct):
    fault: str = ""
    """Why it cannot be used."""
    lark: str | None = None
    """The grammar in Lark, if it came in GBNF."""


class GrammarValidator:
    def __init__(self, lexicon: GrammarVocabulary) -> None:
        self._lexicon = lexicon
        # A child dies with the thread that started it. With two, one slow grammar delays nobody.
        self._threads = ThreadPoolExecutor(2, "core-grammar-trials")
        self._children: dict[int, Child[Validation]] = {}
        self._verdicts: OrderedDict[bytes, Future[Validation]] = OrderedDict()
        self._lock = threading.Lock()

    def judge(self, grammar: dict[str, Any]) -> Validation:
        """Blocks; may be called from any thread. Callers with the same grammar share a trial."""
        text = json.dumps(grammar, allow_nan=False)
        digest = hashlib.sha256(text.encode()).digest()
        with self._lock:
            trial = self._verdicts.pop(digest, None) or self._threads.submit(self._try, text)
            self._verdicts[digest] = trial
            if len(self._verdicts) > _REMEMBERED:
                self._verdicts.popitem(last=False)
        try:
            return trial.result()
        except TimeoutError:  # a busy machine may be to blame, so it may be tried again
            with self._lock:
                self._verdicts.pop(digest, None)
            return Validation(f"it did not compile within {DEADLINE:g} s")

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _try(self, grammar: str) -> Validation:
        thread = threading.get_ident()
        for last_chance in (thread not in self._children, True):
            child = self._children.get(thread)
            try:
                if not child:
                    child = self._children[thread] = Child[Validation](__name__, Validation)
                    child.channel.send(self._lexicon)
                    if (start := child.channel.receive(_START_DEADLINE)).fault:
                        self._children.pop(thread).stop()
                        return start
                child.channel.send(grammar)
                return child.channel.receive(DEADLINE)
            except TimeoutError:
                self._children.pop(thread).stop()
                raise
            except EOFError:  # an old child may have died of something else
                self._children.pop(thread).stop()
                if last_chance:
                    break
        return Validation("it is too large, or its parts refer to each other too deeply")


def _serve(channel: Channel[GrammarVocabulary | str]) -> None:
    from llguidance.gbnf_to_lark import any_to_lark

    from core.scheduler.grammar import GrammarCompiler

    def judge(grammar: dict[str, Any]) -> Validation:
        given = lark = grammar.get("lark_grammar")
        if given is not None:
            try:
                lark = grammar["lark_grammar"] = any_to_lark(given)
            except Exception as error:  # it raises nothing more specific
                return Validation(summarize(error)[:300])
        fault = compiler.guide(json.dumps({"grammars": [grammar]}), []).fault
        return Validation(fault) if fault else Validation(lark=None if lark == given else lark)

    lexicon = channel.receive()
    assert isinstance(lexicon, GrammarVocabulary)
    try:
        compiler = GrammarCompiler(lexicon)
    except ValueError as error:
        channel.send(
            Validation(f"llguidance cannot read this model's tokenizer: {summarize(error)}")
        )
        return
    channel.send(Validation())
    while isinstance(text := channel.receive(), str):
        channel.send(judge(json.loads(text)))


if __name__ == "__main__":
    import contextlib
    import faulthandler

    parent = connect_to_parent(GrammarVocabulary | str)
    faulthandler.disable()  # a crash here is a verdict, and not worth a trace or a core file
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_HEAP_BYTES, _HEAP_BYTES))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as small_stack, contextlib.suppress(EOFError):
        small_stack.submit(_serve, parent).result()
