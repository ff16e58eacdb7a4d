"""A failure of the host is reported plainly, and is not remembered as anyone's fault."""

import errno
import os
import signal
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from core.frontend import grammar_validator
from core.frontend.grammar_validator import GrammarValidator
from core.ipc.process import Child, describe_exit
from core.kernels.messages import TrialRequest
from core.kernels.verdicts import VerdictCache
from core.messages import GrammarVocabulary
from core_api.errors import as_api_error
from tests.api.actor import write_actor


def test_a_grammar_is_not_blamed_for_the_host(tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(write_actor(tmp_path))
    size, eos = len(tokenizer), [tokenizer.eos_token_id]
    validator = GrammarValidator(
        GrammarVocabulary(tokenizer.backend_tokenizer.to_str(), size, size, eos)
    )

    class NoDescriptors(Child):
        def __init__(self, *_):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    class OutOfMemory(Child):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.kill()

    grammar = {"lark_grammar": 'start: "a"'}
    for failing, cause in ((NoDescriptors, "open files"), (OutOfMemory, "SIGKILL")):
        with monkeypatch.context() as patch:
            patch.setattr(grammar_validator, "Child", {grammar_validator.Validation: failing})
            with pytest.raises(OSError, match=cause) as raised:
                validator.validate(grammar)
        assert as_api_error(raised.value).status == 503
    assert not validator.validate(grammar).error
    validator.close()


def test_a_trial_does_not_wait_for_ever_for_a_lock(tmp_path):
    cache, trial = (
        VerdictCache(tmp_path, ""),
        TrialRequest("a:b", "c:d", b"", "e:f", None, (), True),
    )
    entered = []
    with cache.lock(trial, 0.1), cache.lock(trial, 0.1):
        entered.append(True)
    assert entered


def test_a_real_time_signal_is_described():
    assert describe_exit(-(signal.SIGRTMIN + 3)) == f"was killed by signal {signal.SIGRTMIN + 3}"


@pytest.mark.parametrize("sink", ["stalled", "full disk"])
def test_a_log_that_takes_nothing_stops_no_process(sink):
    program = """if True:
        import subprocess, sys
        from core.ipc.log_relay import relayed_stderr
        loud = "import sys; print('x' * 3_000_000, file=sys.stderr, flush=True)"
        with relayed_stderr():
            exec(loud)
            subprocess.run([sys.executable, "-c", loud], check=True)"""
    reading, writing = os.pipe()
    target = writing if sink == "stalled" else os.open("/dev/full", os.O_WRONLY)
    assert (
        subprocess.run([sys.executable, "-c", program], stderr=target, timeout=120).returncode == 0
    )
    for descriptor in {reading, writing, target}:
        os.close(descriptor)
