"""A plugin that holds the engine at known points, so that no scene is a race against it.

A gate is closed while a file of its name is in the server's working folder.
"""

import sys
import time
from pathlib import Path

CORE_API = 1


def _wait_at(gate):
    while Path(gate).exists():
        time.sleep(0.05)


def _hold_after_token(step):
    """The "answer" gate holds the step after that which sent the token in the file "token"."""
    token, is_due = int(Path("token").read_text()), False

    def held_step(engine):
        nonlocal is_due
        if is_due:
            _wait_at("answer")
        outputs = step(engine)
        is_due = any(token in output.tokens for output in outputs)
        return outputs

    return held_step


if "core.engine.start" in sys.modules and Path("token").exists():  # this process is a rank
    from core.engine.engine import Engine

    _wait_at("start")
    Engine.step = _hold_after_token(Engine.step)
