"""The `isa` fixture, which runs a test on each build of the native kernels."""

from importlib import import_module

import pytest

from core_cpu import launch, library, panels, plugin, torch_ops
from tests.plugins.cpu import emulation


@pytest.fixture(scope="package")
def emulated_neon(tmp_path_factory):
    with emulation.build_neon(tmp_path_factory.mktemp("neon")) as process:
        yield emulation.Remote(process)


@pytest.fixture(scope="package")
def emulated_avx512(tmp_path_factory):
    with emulation.build_avx512(tmp_path_factory.mktemp("avx512")) as process:
        yield emulation.Remote(process)


@pytest.fixture(
    params=[
        *library.instruction_sets(),
        *(pytest.param(name, marks=pytest.mark.full) for name in emulation.BUILDS),
    ]
)
def isa(request, monkeypatch):
    if request.param in emulation.BUILDS:
        build = request.getfixturevalue(request.param)
        replacements = {"launch": build.launch, "native": lambda: build}
    else:
        build = import_module(f"core_cpu._{request.param}")
        build.start_threads(3)
        replacements = {"native": lambda: build}
    if request.param == "emulated_neon":
        replacements["int8_units"] = lambda: "dotprod"
    kernels = [*plugin.core_kernels(), *plugin.core_attention_backends()]
    modules = {kernel.load.partition(":")[0] for kernel in kernels if kernel.provider == "cpu"}
    for module in [launch, panels, torch_ops, *map(import_module, modules)]:
        for name in replacements.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, replacements[name])
