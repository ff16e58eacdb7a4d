"""The GPU platforms' releasable memory, over a double of each vendor's driver."""

import ctypes
import gc
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from core.errors import CoreError
from core_triton.runtime import virtual_memory
from core_triton.runtime.emulation import Emulator
from core_triton.runtime.virtual_memory import VirtualMemory
from tests.rollouts.support import PROMPT, answer, trained
from tests.support import checkpoints
from tests.support.gpus import emulating
from tests.support.oracle import errors, tiny

BACKENDS = Path(find_spec("triton").origin).parent / "backends"
HEADERS = {
    "cu": [f"-I{BACKENDS}/nvidia/include"],
    "hip": [f"-I{BACKENDS}/amd/include", "-D__HIP_PLATFORM_AMD__"],
}


def build_driver(folder, prefix):
    library, source = str(folder / "driver.so"), Path(__file__).with_name("driver_double.c")
    subprocess.run(["cc", "-shared", "-fPIC", *HEADERS[prefix], source, "-o", library], check=True)
    return (library, prefix), lambda name: ctypes.c_size_t.in_dll(ctypes.CDLL(library), name)


@pytest.mark.parametrize("prefix", ["cu", "hip"])
def test_memory_goes_back_to_the_driver_and_addresses_stay(tmp_path, monkeypatch, prefix):
    monkeypatch.setattr(virtual_memory, "_CHUNK", 100_000)
    driver, variable = build_driver(tmp_path, prefix)
    assert ctypes.sizeof(virtual_memory._Properties) == variable("properties_size").value
    assert ctypes.sizeof(virtual_memory._Access) == variable("access_size").value
    tensors = [large := torch.randn(300, 301), large.T[5:], torch.arange(7, dtype=torch.uint8)]
    values = [each.clone() for each in tensors]
    memory = VirtualMemory(tensors, driver, Emulator(), torch.device("cpu"))
    assert all(map(torch.equal, tensors, values))
    needed = variable("used").value
    assert large.nbytes < needed < 1.2 * large.nbytes

    memory.release()
    assert variable("used").value == 0
    variable("capacity").value = needed - 1
    with pytest.raises(CoreError, match="MemCreate failed with error 2"):
        memory.restore()
    assert variable("used").value == 0
    variable("capacity").value = needed
    memory.restore()
    assert not any(each.any() for each in tensors)
    del memory, tensors, large
    gc.collect()
    assert variable("used").value == 0


@pytest.mark.full
def test_an_emulated_gpu_sleeps_and_is_updated_under_its_graphs(tmp_path, monkeypatch):
    driver, variable = build_driver(tmp_path, "hip")
    monkeypatch.setattr(
        "core_triton.runtime.platform.GpuPlatform.releasable",
        lambda self, tensors: VirtualMemory(tensors, driver, self.runtime, self.device),
    )
    folder = checkpoints.write(tmp_path / "model", "llama", num_hidden_layers=1)
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 32}
    settings = emulating("gfx942") | limits | {"num_gpu_blocks_override": 4, "dtype": "float32"}
    with tiny(folder, enable_sleep_mode=True, **settings) as llm:
        before = answer(llm, 2, PROMPT[:8])
        monkeypatch.setattr("core_triton.runtime.graphs.GraphCapturer.capture", None)
        llm.sleep(1)
        assert variable("used").value == 0
        llm.wake_up()
        assert answer(llm, 2, PROMPT[:8]) == before
        llm.sleep(2)
        llm.update_weights((model := trained(folder)).state_dict())
        llm.wake_up()
        assert errors(llm, model, PROMPT[:8], 2).max() < 1e-4
