from typing import Annotated

from pydantic import Field

from core.settings import EngineSettings
from core.settings.plugins import PluginSelection
from core.settings.types import ExpandedPath, GpuName, Listed, Lowercase


class SelftestSettings(PluginSelection):
    """The options of `core selftest`."""

    quick: bool = False
    """Serve only the models that cover every weight format, and time fewer sizes."""

    as_json: ExpandedPath | None = None
    """Also write the report to this file, as JSON, after every case."""

    only: Annotated[list[str], Listed] = []
    """Run only the cases whose names match one of these globs, such as 'serve/*/fp8'."""

    jobs: int | None = Field(default=None, ge=1, le=64)
    """How many cases run at once. Unset, as many as the cores and the memory allow, up to 16."""

    case_timeout: float = Field(default=1800, ge=1, le=86_400)
    """Fail a case that has not ended after this many seconds."""

    platform: Annotated[str, Lowercase] = "auto"
    """Where to run. `auto` takes the best that applies; `core plugins` lists them."""

    emulate: GpuName = None
    """Run a GPU's kernels on the CPU, with far fewer requests. A target, such as gfx942."""

    cache_dir: ExpandedPath = Field(
        default_factory=lambda: EngineSettings.model_fields["cache_dir"].get_default(
            call_default_factory=True
        )
    )
    """Where to find the machine code and tuned tiles that serving uses. Unset, ~/.cache/core."""
