"""Compiles each new grammar in a child process first. A long chain of rules overflows the
compiler's stack, and some short regular expressions keep it busy for minutes."""

import hashlib
import resource
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from core.channels import Channel
from core.errors import summarize
from core.process import Child, connect_to_parent
from core.scheduler.messages import Lexicon

DEADLINE = 10.0
_START_DEADLINE = 120.0
_REMEMBERED = 4096
_STACK_BYTES = 1 << 20  # an eighth of what the engine's threads have
_HEAP_BYTES = 4 << 30


class Trials:
    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        # A child dies with the thread that started it. With two, one slow grammar delays nobody.
        self._threads = ThreadPoolExecutor(2, "core-grammar-trials")
        self._children: dict[int, Child[str]] = {}
        self._verdicts: OrderedDict[bytes, str] = OrderedDict()
        self._lock = threading.Lock()

    def fault(self, grammar: str) -> str:
        """Why it cannot be used, or nothing. Blocks; may be called from any thread."""
        digest = hashlib.sha256(grammar.encode()).digest()
        with self._lock:
            if digest in self._verdicts:
                self._verdicts.move_to_end(digest)
                return self._verdicts[digest]
        try:
            verdict = self._threads.submit(self._try, grammar).result()
        except TimeoutError:  # which a busy machine may be to blame for
            return f"it did not compile within {DEADLINE:g} s"
        with self._lock:
            self._verdicts[digest] = verdict
            if len(self._verdicts) > _REMEMBERED:
                self._verdicts.popitem(last=False)
        return verdict

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _try(self, grammar: str) -> str:
        thread = threading.get_ident()
        for last_chance in (thread not in self._children, True):
            child = self._children.get(thread)
            try:
                if not child:
                    child = self._children[thread] = Child[str](__name__, str)
                    child.channel.send(self._lexicon)
                    if fault := child.channel.receive(_START_DEADLINE):
                        self._children.pop(thread).stop()
                        return fault
                child.channel.send(grammar)
                return child.channel.receive(DEADLINE)
            except TimeoutError:
                self._children.pop(thread).stop()
                raise
            except EOFError:  # an old child may have died of something else
                self._children.pop(thread).stop()
                if last_chance:
                    break
        return "it is too large, or its parts refer to each other too deeply"


def _serve(channel: Channel[Lexicon | str]) -> None:
    from core.grammars.guide import Compiler

    lexicon = channel.receive()
    assert isinstance(lexicon, Lexicon)
    try:
        compiler = Compiler(lexicon)
    except ValueError as error:
        channel.send(f"llguidance cannot read this model's tokenizer: {summarize(error)}")
        return
    channel.send("")
    while isinstance(grammar := channel.receive(), str):
        channel.send(compiler.guide(grammar, []).fault or "")


if __name__ == "__main__":
    import contextlib
    import faulthandler

    parent = connect_to_parent(Lexicon | str)
    faulthandler.disable()  # a crash here is a verdict, and not worth a trace or a core file
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_HEAP_BYTES, _HEAP_BYTES))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as small_stack, contextlib.suppress(EOFError):
        small_stack.submit(_serve, parent).result()
