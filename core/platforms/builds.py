"""What a platform that compiles its kernels can say about them without its device."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass


@dataclass(frozen=True)
class Build:
    """The result of compiling one variant of a kernel for a target."""

    registers: int = 0
    """The registers that each thread uses."""
    spills: int = 0
    """Bytes of each thread's values that did not fit its registers."""
    shared: int = 0
    """Bytes of shared memory."""
    matrix: str = ""
    """The matrix instruction that it uses most."""
    load_bits: int = 0
    """Its widest load from global memory."""
    fault: str | None = None
    """Why it does not compile for the target, or does not fit it."""


@dataclass(frozen=True)
class Launch:
    """A recorded launch of a kernel, which `build` compiles."""

    kernel: str
    variant: Hashable
    """Equal for launches that run the same machine code."""
    grid: tuple[int, ...]
    build: Callable[[], Build]
