"""Discovery and diagnosis, on a made-up KFD topology."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

from core.errors import StartupError
from core.parallel import Group, Place
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.settings import EngineSettings
from core_rocm import discovery
from core_rocm.platform import RocmPlatform
from tests.support.processes import run_core

ROCM = "platform rocm"

SCRATCH = "HSA_NO_SCRATCH_RECLAIM"


@pytest.fixture
def machine(tmp_path, monkeypatch, torch_build):
    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def build(*versions):
        for index, version in enumerate([0, *versions]):
            node = f"sys/devices/virtual/kfd/kfd/topology/nodes/{index}"
            facts = {
                "gfx_target_version": version,
                "drm_render_minor": 127 + index,
                "unique_id": 0xAB00 + index,
            }
            write(f"{node}/gpu_id", f"{version and 5000 + index}\n")
            write(f"{node}/properties", "".join(f"{k} {v}\n" for k, v in facts.items()))
            write(
                f"{node}/mem_banks/0/properties",
                f"heap_type {int(index > 0)}\nsize_in_bytes {192 << 30}\n",
            )
            write(f"dev/dri/renderD{127 + index}")
        write("dev/kfd")
        return tmp_path

    monkeypatch.setattr(discovery, "ROOT", tmp_path)
    torch_build("2.13.0+rocm7.2", hip="7.2.0")
    return build


def test_a_healthy_machine_is_chosen(machine, doctor):
    machine(90402, 90402, 90010, 90500)
    assert choose_platform(Registry.discover(), "auto").name == "rocm"
    report = doctor(ROCM)
    for devices in ("2 x gfx942 (192.0 GiB)", "1 x gfx90a", "1 x gfx950"):
        assert f"ok: {devices}" in report
    assert "fault" not in report


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, [*range(1, 12)]),
        ({"HIP": "10,2"}, [11, 3]),
        ({"CUDA": "1"}, [2]),
        ({"ROCR": "4,5,6", "HIP": "2,0"}, [7, 5]),
        ({"ROCR": "4,5", "CUDA": "4,5"}, [5, 6]),
        ({"ROCR": "GPU-000000000000ab03,0"}, [3, 1]),
        ({"HIP": "1,-1,2"}, [2]),
        ({"HIP": "1,1"}, []),
        ({"HIP": ""}, []),
    ],
)
def test_visibility(machine, monkeypatch, variables, expected):
    machine(*[90402] * 11)
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    assert [int(d.uuid[-2:], 16) for d in discovery.visible(discovery.present())] == expected


@pytest.mark.parametrize(
    ("harm", "diagnosis"),
    [
        (lambda m: m.torch_build("2.13.0+cu130", cuda="13.0"), "cuda 13.0, where a ROCm build is"),
        (lambda m: (m.root / "dev/kfd").unlink(), "cannot open /dev/kfd.*render and video"),
        (lambda m: (m.root / "dev/dri/renderD128").unlink(), "cannot open any GPU in /dev/dri"),
        (lambda m: m.setenv("HIP_VISIBLE_DEVICES", "1"), "leaves none of the 1 GPUs"),
        (lambda m: [m.setenv(f"{n}_VISIBLE_DEVICES", n) for n in ("HIP", "CUDA")], "differ"),
    ],
)
def test_an_unusable_gpu_stops_the_start(
    machine, doctor, torch_build, monkeypatch, harm, diagnosis
):
    harm(SimpleNamespace(root=machine(90402), torch_build=torch_build, setenv=monkeypatch.setenv))
    with pytest.raises(StartupError, match=f"rocm is present but unusable: .*{diagnosis}"):
        choose_platform(Registry.discover(), "auto")
    assert "fault: " in doctor(ROCM)


def test_hidden_and_laptop_gpus_leave_the_cpu(machine, monkeypatch):
    machine(100306)
    with pytest.raises(StartupError, match="the GPU is a gfx1036"):
        choose_platform(Registry.discover(), "rocm")
    machine(90402)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    with pytest.raises(StartupError, match=r"does not apply here: .* hides every GPU"):
        choose_platform(Registry.discover(), "rocm")


def test_warnings_name_their_fixes(machine, doctor, install_plugin, monkeypatch):
    machine(90010)
    install_plugin("cupy_cuda12x", "")
    monkeypatch.setattr(discovery, "interface_version", lambda: (1, 6))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=64 << 20))
    monkeypatch.setattr(
        "core.cli.doctor.sys",
        SimpleNamespace(version_info=SimpleNamespace(releaselevel="candidate")),
    )
    report = doctor("")
    del sys.modules["cupy_cuda12x"]
    for line in (
        "warning: these are built for CUDA, on a ROCm machine: cupy-cuda12x 1.0",
        "KFD interface 1.6, too old to tell free memory | Upgrade the host's amdgpu",
        "/dev/shm has only 64.0 MiB",
        "is a pre-release",
    ):
        assert line in report


@pytest.fixture
def hip(monkeypatch):
    """Two made-up GPUs. Returns the environment as HIP read it when it initialised."""
    read = {}

    def device_count():
        read.update({} if read else os.environ)
        return 2

    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != SCRATCH})
    facts = {"name": "AMD Instinct MI210", "major": 9, "minor": 0, "multi_processor_count": 104}
    properties = SimpleNamespace(
        gcnArchName="gfx90a:sramecc+:xnack-", total_memory=64 << 30, **facts
    )
    monkeypatch.setattr("core_triton.runtime.compiler.configure", lambda *_, **__: None)
    monkeypatch.setattr("torch.cuda.device_count", device_count)
    monkeypatch.setattr("torch.cuda.set_device", lambda _: None)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: properties)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: bool(read))
    return read


@pytest.mark.parametrize(("given", "read"), [({}, "1"), ({SCRATCH: "0"}, "0")])
def test_scratch_reclaim_is_off_by_default_when_hip_initialises(hip, given, read):
    os.environ.update(given)
    RocmPlatform(EngineSettings())
    assert hip[SCRATCH] == read


def test_a_trial_that_failed_is_repeated_once_that_variable_changes(hip):
    before = RocmPlatform(EngineSettings()).fingerprint()
    os.environ[SCRATCH] = "0"
    assert RocmPlatform(EngineSettings()).fingerprint() != before


@pytest.mark.parametrize("late", [False, True])
def test_collectives_warn_if_hip_initialised_without_it(hip, monkeypatch, caplog, late):
    monkeypatch.setattr("core_triton.runtime.collectives.ProcessGroups.connect", lambda *_: None)
    if late:
        torch.cuda.device_count()
    RocmPlatform(EngineSettings()).connect(None, Group(), "127.0.0.1", 1)
    assert (f"Start Python with {SCRATCH}=1" in caplog.text) == late


def test_a_real_device_is_known_by_its_architecture_and_not_its_capability(hip):
    platform = RocmPlatform(EngineSettings(), Place(1))
    assert (platform.target, platform.gpu.units, str(platform.device)) == ("gfx90a", 104, "cuda:1")
    assert platform.quantization.activations == {"int8"}  # and no fp8, which an H100 has
    with pytest.raises(StartupError, match=r"Cannot open GPU 2: .* torch sees 2 GPUs"):
        RocmPlatform(EngineSettings(), Place(2))


@pytest.mark.skipif(bool(discovery.present()), reason="this machine has an AMD GPU")
def test_the_platform_on_a_machine_without_one():
    done = run_core("serve", "--platform", "rocm", "--port", "0")
    assert done.returncode == 1
    assert "the amdgpu driver lists no GPU" in done.stderr
    assert "Traceback" not in done.stderr
