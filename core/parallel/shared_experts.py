"""What `-dp` with `--enable-expert-parallel` means: whole copies if they fit, else DP attention.

To vLLM it always means that the ranks share the experts. Only a rank knows its device's memory, so
whole copies are tried first, and the refusal of a rank says whether sharing would fit.
"""

import logging

from core.settings import EngineSettings

log = logging.getLogger(__name__)

FITS_IF_SHARED = "It fits with --enable-dp-attention."


def could_share(settings: EngineSettings) -> bool:
    return (
        settings.data_parallel_size > 1
        and settings.enable_expert_parallel
        and settings.pipeline_parallel_size == 1
        and not settings.enable_dp_attention
    )


def shared_instead(settings: EngineSettings, refusal: str) -> EngineSettings | None:
    """The settings to try next, if that refusal of a start calls for DP attention."""
    # torchrun's ranks end with the start that failed, so there the advice has to do.
    if FITS_IF_SHARED not in refusal or settings.distributed_executor_backend == "torchrun":
        return None
    log.warning(
        "%d whole copies of the model do not fit, so the ranks share its experts. Add "
        "--enable-dp-attention to start that way at once.",
        settings.data_parallel_size,
    )
    return settings.model_copy(update={"enable_dp_attention": True})
