"""The facts about a GPU that tile sizes, planning and the roofline depend on."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """One GPU product, with the figures from its data sheet."""

    name: str
    target: str
    gibibytes: float
    terabytes_per_second: float
    teraflops: tuple[float, ...]
    """Dense rates: for 16 bits, then for fp8 and MXFP4 if its matrix units take those."""
    units: int
    """AMD's compute units, or NVIDIA's streaming multiprocessors."""
    shared_kib: int
    fp8: str = "e4m3fn"

    @property
    def amd(self) -> bool:
        return self.target.startswith("gfx")

    @property
    def wave(self) -> int:
        return 64 if self.amd else 32

    @property
    def elements(self) -> frozenset[str]:
        """The fp8 and fp4 types that our kernels multiply natively on this GPU."""
        return frozenset((self.fp8, "e2m1")[: len(self.teraflops) - 1][: 2 if self.amd else 1])


def targets(gpus: Iterable[Gpu]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(gpu.target for gpu in gpus))
