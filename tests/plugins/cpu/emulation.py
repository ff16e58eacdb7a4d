"""Kernels that this processor may not run: NEON under QEMU, and bf16 units in plain C++."""

import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
SOURCES = HERE.parents[2] / "plugins/cpu/csrc"
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


def build(folder):
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    others = ("module", "detect", "pairs")
    kernels = [path for path in SOURCES.glob("*.cpp") if path.stem not in others]
    flags = ["-std=c++20", "-O2", "-static", "-pthread", "-ffp-contract=off", "-DCORE_NEON"]
    program = folder / "remote"
    command = [COMPILER, *flags, f"-I{SOURCES}", HERE / "remote.cpp", *kernels, "-o", program]
    subprocess.run(command, check=True)
    return subprocess.Popen([EMULATOR, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def build_units(folder):
    flags = ["-std=c++20", "-O1", "-pthread", "-Wno-psabi", "-DONLY=paired_linear", f"-I{SOURCES}"]
    sources = [HERE / "remote.cpp", SOURCES / "pairs.cpp", SOURCES / "threads.cpp"]
    program, compiler = folder / "remote", os.environ.get("CXX", "c++").split()
    command = [*compiler, *flags, "-include", HERE / "units.h", *sources, "-o", program]
    subprocess.run(command, check=True)
    return subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


class Remote:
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
