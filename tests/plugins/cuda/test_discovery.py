"""Discovery and diagnosis through the real NVML bindings, on a made-up library."""

import subprocess

import pynvml
import pytest

from core.errors import StartupError
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core_cuda import discovery
from core_cuda.gpus import target_for

LIBRARY = r"""
#include <stdio.h>
#include <stdlib.h>
static int number(const char* name) { return atoi(getenv(name)); }
int nvmlInitWithFlags(unsigned flags) { return number("FAKE_STATUS"); }
int nvmlShutdown(void) { return 0; }
const char* nvmlErrorString(int code) { return "made up"; }
int nvmlSystemGetDriverVersion(char* to, unsigned size) { return snprintf(to, size, "%d.54.03", number("FAKE_DRIVER")) < 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t* handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetName(size_t gpu, char* to, unsigned size) { return snprintf(to, size, gpu < 3 ? "NVIDIA L4" : "Tesla T4") < 0; }
int nvmlDeviceGetUUID(size_t gpu, char* to, unsigned size) { return snprintf(to, size, "GPU-a%zu-ff", gpu) < 0; }
int nvmlDeviceGetMemoryInfo(size_t gpu, unsigned long long* info) { info[0] = 24ull << 30; return 0; }
int nvmlDeviceGetCudaComputeCapability(size_t gpu, int* major, int* minor) { *major = gpu < 3 ? 8 : 7; *minor = gpu < 3 ? 9 : 5; return 0; }
"""  # noqa: E501
CUDA = "platform cuda"


@pytest.fixture(autouse=True)
def _machine(tmp_path, monkeypatch, torch_build):
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=LIBRARY, text=True, check=True
    )
    monkeypatch.setattr(pynvml, "nvmlLib", pynvml.CDLL(library))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(discovery, "CONTROL", tmp_path / "nvidiactl")
    for name, value in {
        "FAKE_STATUS": "0",
        "FAKE_DRIVER": "580",
        "CUDA_VISIBLE_DEVICES": "GPU-a2,0",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(discovery, "_library_major", lambda: 0)
    torch_build("2.13.0+cu130", cuda="13.0")


def test_a_healthy_machine_is_chosen(doctor):
    assert choose_platform(Registry.discover(), "auto").name == "cuda"
    report = doctor(CUDA)
    assert "ok: 2 x NVIDIA L4 (sm_89, 24.0 GiB)" in report
    assert "fault" not in report


@pytest.mark.parametrize(
    ("variable", "value", "diagnosis"),
    [
        ("FAKE_DRIVER", "535", "the driver is 535.54.03, and torch's CUDA 13.0 needs 580"),
        ("FAKE_STATUS", str(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH), "mismatch.* reboot"),
        ("CUDA_VISIBLE_DEVICES", "2", "Tesla T4 .* is older than sm_80"),
        ("CUDA_VISIBLE_DEVICES", "GPU-a", "leaves none of the 3 GPUs"),
    ],
)
def test_an_unusable_gpu_stops_the_start(doctor, monkeypatch, variable, value, diagnosis):
    monkeypatch.setenv(variable, value)
    with pytest.raises(StartupError, match=f"cuda is present but unusable: .*{diagnosis}"):
        choose_platform(Registry.discover(), "auto")
    assert "fault: " in doctor(CUDA)


def test_a_cpu_build_of_torch_is_named(torch_build):
    torch_build("2.13.0+cpu")
    with pytest.raises(StartupError, match=r"built for the CPU only.*make serve PLATFORM=cuda"):
        choose_platform(Registry.discover(), "auto")


def test_without_a_driver_it_does_not_apply(doctor, monkeypatch):
    monkeypatch.setenv("FAKE_STATUS", str(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    assert doctor(CUDA).startswith("ok: does not apply here: there is no NVIDIA driver")


def test_unlisted_chips_take_the_tables_of_their_kin():
    assert [target_for(*chip) for chip in ((8, 7), (10, 3), (12, 0))] == [
        "sm_86",
        "sm_100",
        "sm_89",
    ]
