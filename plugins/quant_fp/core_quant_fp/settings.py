from pathlib import Path
from typing import ClassVar

from pydantic import Field

from core.errors import StartupError
from core.settings import ModelSettings, PluginSettings
from core_quant_fp.plugin import READ_ONLY_FORMATS


class FormatSettings(PluginSettings):
    """The options that tune a format of -q."""

    quant_exp_bits: int | None = Field(default=None, ge=1)
    """With -q fp2 to fp7, how many of the bits are the exponent."""

    deepspeed_fp_bits: int | None = Field(default=None, ge=1)
    """With -q deepspeedfp, the bits per weight: 4, 6, 8 or 12."""

    def check_against(self, settings: ModelSettings) -> None:
        quantizes = settings.quantization and settings.quantization not in READ_ONLY_FORMATS
        if (self.quant_exp_bits or self.deepspeed_fp_bits) and not quantizes:
            raise StartupError("--quant-exp-bits and --deepspeed-fp-bits need a format. Add -q.")


class QuantizeSettings(ModelSettings):
    """The options of `core quantize`."""

    short_flags: ClassVar[dict[str, str]] = ModelSettings.short_flags | {"output": "-o"}

    output: Path
    """The folder to create."""
