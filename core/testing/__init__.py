"""The conformance kit, for a plugin's tests. A check raises `AssertionError` with what it found.

Checks find their subject through its entry point, as a server would, so install the plugin first.
"""

from core.testing.cases import FormatCase, ModelCase
from core.testing.checkpoints import write_checkpoint
from core.testing.formats import check_format
from core.testing.kernels import check_kernel
from core.testing.models import check_model
from core.testing.platforms import check_platform

__all__ = [
    "FormatCase",
    "ModelCase",
    "check_format",
    "check_kernel",
    "check_model",
    "check_platform",
    "write_checkpoint",
]
