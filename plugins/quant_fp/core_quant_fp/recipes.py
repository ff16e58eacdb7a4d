"""What each `-q` name means."""

from msgspec.structs import replace

from core.errors import StartupError
from core.settings import ModelSettings
from core.weights import Activations, Packing
from core_quant_fp.settings import FormatSettings

FP8 = Packing("e4m3fn", "float32", activations=Activations("e4m3fn"))
MXFP4 = Packing("e2m1", "e8m0", (1, 32))
# Matrix units for MXFP4 take no 16-bit input. Eight bits lose far less than four would.
_MXFP4_AT_LOAD = replace(MXFP4, activations=Activations("e4m3fn", 32, "e8m0"))

_EXPONENT_BITS = {2: 1, 3: 2, 4: 2, 5: 2, 6: 2, 7: 3}  # Aphrodite's defaults
_DEEPSPEED = {4: ("e2m1", 32), 6: ("e3m2", 128), 8: ("e4m3", 128), 12: ("e7m4", 128)}


def recipe(settings: ModelSettings) -> Packing:
    """The packing that -q and its options ask for."""
    name, options = settings.quantization or "", FormatSettings.of(settings)
    fixed = name in ("fp8", "mxfp4", "deepspeedfp")
    if options.quant_exp_bits and fixed:
        raise StartupError(f"--quant-exp-bits is for -q fp2 to fp7, not for -q {name}. Drop it.")
    if options.deepspeed_fp_bits and name != "deepspeedfp":
        raise StartupError(
            f"--deepspeed-fp-bits is for -q deepspeedfp, not for -q {name}. Drop it."
        )

    if name == "deepspeedfp":
        if options.deepspeed_fp_bits not in _DEEPSPEED:
            raise StartupError("-q deepspeedfp needs --deepspeed-fp-bits 4, 6, 8 or 12.")
        element, group = _DEEPSPEED[options.deepspeed_fp_bits]
        return Packing(element, "float32", (1, group))
    if fixed:
        return FP8 if name == "fp8" else _MXFP4_AT_LOAD
    bits = int(name.removeprefix("fp"))
    exponent, most = options.quant_exp_bits or _EXPONENT_BITS[bits], min(5, bits - 1)
    if exponent > most:
        raise StartupError(f"-q {name} takes --quant-exp-bits from 1 to {most}, not {exponent}.")
    return Packing(f"e{exponent}m{bits - 1 - exponent}", "float16")
