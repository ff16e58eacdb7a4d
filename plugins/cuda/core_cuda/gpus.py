"""The NVIDIA GPUs that Core supports."""

from core_triton.gpu import Gpu

GPUS = (
    Gpu("A100", "sm_80", 80, 2.039, (312,), 108, 163),
    Gpu("A6000", "sm_86", 48, 0.768, (155,), 84, 99),
    Gpu("L4", "sm_89", 24, 0.3, (121, 242), 58, 99),
    Gpu("H100", "sm_90", 80, 3.35, (989, 1979), 132, 227),
    Gpu("H200", "sm_90", 141, 4.8, (989, 1979), 132, 227),
    Gpu("B200", "sm_100", 180, 7.7, (2250, 4500, 9000), 148, 227),
)


def target_for(major: int, minor: int) -> str | None:
    """The target for a compute capability. An unlisted GPU gets the most similar target."""
    if major < 8:
        return None
    if major == 8:
        return {0: "sm_80", 9: "sm_89"}.get(minor, "sm_86")
    return {9: "sm_90", 10: "sm_100"}.get(major, "sm_89")  # sm_89 needs least shared memory
