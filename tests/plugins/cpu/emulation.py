"""Builds for other processors: NEON under QEMU, and AVX-512 and bf16 on intrinsics in plain C++."""

import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from core_cpu import library

HERE = Path(__file__).parent
SOURCES = HERE.parents[2] / "plugins/cpu/csrc"
KERNELS = (
    "integers",
    "int8_linear",
    "linear",
    "attention",
    "latent",
    "blocks",
    "compressed",
    "streams",
    "encoder",
    "recurrent",
    "experts",
    "rowwise",
    "sampling",
    "logits",
    "lora",
    "slots",
)
BUILDS = ("emulated_neon", "emulated_avx512")
CROSS, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"


def _start(folder, compiler, flags, kernels, emulator=()):
    sources = [HERE / "remote.cpp", *(SOURCES / f"{name}.cpp" for name in (*kernels, "threads"))]
    common, program = (
        ["-std=c++20", "-pthread", "-ffp-contract=off", "-Wno-psabi"],
        folder / "remote",
    )
    subprocess.run(
        [*compiler, *common, *flags, f"-I{SOURCES}", *sources, "-o", program], check=True
    )
    return subprocess.Popen([*emulator, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def build_neon(folder):
    if not (shutil.which(CROSS) and shutil.which(QEMU)):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    return _start(folder, [CROSS], ["-O2", "-static", "-DCORE_NEON"], KERNELS, [QEMU])


def build_avx512(folder):
    if library.instruction_sets()[0] != "avx2":
        pytest.skip("is for a processor that has AVX2 and no more")
    flags = [
        "-O0",
        "-mavx2",
        "-mfma",
        "-mf16c",
        "-DCORE_AVX512",
        "-include",
        HERE / "avx512_intrinsics.h",
    ]
    return _start(folder, ["g++"], flags, KERNELS)


def build_bf16(folder):
    flags = ["-O1", "-DONLY=bf16_linear", "-include", HERE / "bf16_intrinsics.h"]
    return _start(folder, os.environ.get("CXX", "c++").split(), flags, ["bf16_linear"])


class Remote:
    """A stand-in for a native module, which runs each kernel in a remote.cpp process."""

    def __init__(self, process):
        self.process = process
        self.LANES, self.PANEL = map(int, process.stdout.readline().split())

    def launch(self, kernel, *arguments):
        memory, packed = {}, b""
        for argument in arguments:
            index, value = -1, argument
            if isinstance(argument, torch.Tensor):
                storage = argument.untyped_storage()
                memory[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                index = list(memory).index(storage.data_ptr())
                value = argument.storage_offset() * argument.itemsize
            packed += struct.pack("<qd", index, value or 0)

        write = self.process.stdin.write
        write(struct.pack("<q", len(kernel)) + kernel.encode() + struct.pack("<q", len(memory)))
        for buffer in memory.values():
            write(struct.pack("<q", len(buffer)) + buffer.tobytes())
        write(packed)
        self.process.stdin.flush()
        for buffer in memory.values():
            assert self.process.stdout.readinto(buffer) == len(buffer), "the kernel crashed"
