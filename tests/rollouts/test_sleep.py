"""Sleep in one process: what it frees, and what comes back."""

import ctypes
import mmap

import pytest

from core import SamplingParams
from core.engine.rollouts.model_tensors import all_weights
from core.errors import CoreError, InvalidRequestError, StartupError
from core.layers import CachingLayer
from core.platforms import Platform
from tests.rollouts.support import PROMPT, answer, trained
from tests.support import checkpoints
from tests.support.oracle import errors, tiny


def resident_pages(tensors):
    """How many of the tensors' whole pages are in memory, as Linux says."""
    count, mincore = 0, ctypes.CDLL(None).mincore
    for tensor in tensors:
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        pages = max(0, tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE
        flags = (ctypes.c_ubyte * pages)()
        assert not mincore(ctypes.c_void_p(start), ctypes.c_size_t(pages * mmap.PAGESIZE), flags)
        count += sum(flag & 1 for flag in flags)
    return count


@pytest.mark.parametrize("level", [1, 2])
def test_memory_is_released_and_the_same_captures_give_the_same_bits(tmp_path, monkeypatch, level):
    with tiny(checkpoints.write_family(tmp_path, "qwen3-next"), enable_sleep_mode=True) as llm:
        before, model = answer(llm), llm._engine.model_runner.graph_runner.model
        layers = [each for each in model.modules() if isinstance(each, CachingLayer)]
        tensors = all_weights(model), [t for each in layers for t in each.cache.tensors.values()]
        monkeypatch.setattr("core_cpu.capture.CallListCapturer.capture", None)
        assert all(map(resident_pages, tensors))

        llm.sleep(level)
        assert not any(map(resident_pages, tensors))
        for tag in ("weights", "kv_cache"):
            assert llm.is_sleeping()
            with pytest.raises(InvalidRequestError, match="wake_up"):
                answer(llm)
            llm.wake_up([tag])
        assert not llm.is_sleeping()
        assert llm.generate(PROMPT, SamplingParams(max_tokens=1))[0].num_cached_tokens == 0
        assert answer(llm) == before


def test_discarded_weights_are_never_served_from_files_that_have_changed(tmp_path):
    with tiny(checkpoints.write(tmp_path, "llama"), dtype="float32", enable_sleep_mode=True) as llm:
        llm.sleep(1)
        llm.sleep(2)
        (model := trained(tmp_path)).save_pretrained(tmp_path)
        llm.wake_up()
        assert llm.is_sleeping()
        with pytest.raises(InvalidRequestError, match="update_weights"):
            answer(llm)
        llm.update_weights(tmp_path)
        assert errors(llm, model, PROMPT, 6).max() < 1e-4


def test_level_2_comes_back_with_the_latest_update_or_says_why_not(tiny_llama, monkeypatch):
    with tiny(tiny_llama, dtype="float32", enable_sleep_mode=True) as llm:
        llm.sleep(1)
        llm.update_weights((model := trained(tiny_llama)).state_dict())
        llm.sleep(2)
        with monkeypatch.context() as patch:
            patch.setattr("core.engine.rollouts.updater.host_memory", lambda: (0, 0))
            with pytest.raises(CoreError, match="staged in host memory"):
                llm.wake_up()
        with pytest.raises(InvalidRequestError, match="wake_up"):
            answer(llm)
        llm.wake_up()
        assert errors(llm, model, PROMPT, 6).max() < 1e-4


def test_with_no_room_for_a_backup_it_stays_awake(tiny_llama, monkeypatch):
    with tiny(tiny_llama, enable_sleep_mode=True) as llm:
        before = answer(llm)
        monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: open("/dev/full", "r+b", 0))  # noqa: PTH123, SIM115
        with pytest.raises(CoreError, match=r"No space left.*use level 2"):
            llm.sleep(1)
        assert answer(llm) == before


def test_what_cannot_be_done_is_refused(tiny_llama, monkeypatch):
    with tiny(tiny_llama) as llm:
        for call, message in (
            (llm.sleep, "--enable-sleep-mode"),
            (lambda: llm.sleep(3), "0, 1 or 2"),
            (lambda: llm.sleep(0, "later"), "abort, wait, keep"),
            (lambda: llm.wake_up(["weight"]), "weights, kv_cache, scheduling"),
        ):
            with pytest.raises(InvalidRequestError, match=message):
                call()
        llm.sleep(0)
        assert llm.is_sleeping()
        llm.wake_up(["scheduling"])
        assert not llm.is_sleeping()
    monkeypatch.setattr("core.platforms.HostPlatform.releasable", Platform.releasable)
    with pytest.raises(StartupError, match="cannot release memory"):
        tiny(tiny_llama, enable_sleep_mode=True)
