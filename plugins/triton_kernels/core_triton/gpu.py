from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    target: str
    gibibytes: float
    terabytes_per_second: float
    teraflops: tuple[float, ...]
    """Dense: for 16 bits, and then for fp8 and MXFP4 if it has matrix units for those."""
    units: int
    """Compute units, or multiprocessors."""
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
        """The minifloats that our kernels hand to its matrix units."""
        return frozenset((self.fp8, "e2m1")[: len(self.teraflops) - 1][: 2 if self.amd else 1])


def targets(gpus: Iterable[Gpu]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(gpu.target for gpu in gpus))
