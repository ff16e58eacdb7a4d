"""The AMD GPUs that Core supports."""

from core_triton.gpu import Gpu

GPUS = (
    Gpu("MI250X", "gfx90a", 64, 1.6, (191.5,), 110, 64),  # one of a card's two dies
    Gpu("MI300X", "gfx942", 192, 5.3, (1307, 2615), 304, 64, fp8="e4m3fnuz"),
    Gpu("MI325X", "gfx942", 256, 6.0, (1307, 2615), 304, 64, fp8="e4m3fnuz"),
    Gpu("MI355X", "gfx950", 288, 8.0, (2500, 5000, 10100), 256, 160),
)
