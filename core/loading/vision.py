"""Decides whether a checkpoint's images can be served, from its small files. Imports no torch.

A checkpoint whose images cannot be served still serves text, and a request with an image is told
the reason.
"""

import logging
import math
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from core.errors import StartupError, printable, summarize
from core.plugins import Registry
from core.plugins.choice import platform_of_ranks
from core.settings import EngineSettings
from core.step.images import VisionSpec

if TYPE_CHECKING:
    from core.loading.image_processor import ImageProcessor
    from core.loading.repository import Repository
    from core.loading.source import ModelSource

log = logging.getLogger(__name__)

NO_TOWER = "It has no vision tower."
_COLOURS = 3
_MAX_CPU_PIXELS = 1 << 20
"""The default `max_pixels` on a CPU. A tower's attention grows with the square of the pixels."""


class VisionSource(Struct, frozen=True):
    """How a model takes images."""

    model_type: str
    """The name of its `VisionEntry`."""
    options: dict[str, Any]
    """Those of its image processor."""
    spec: VisionSpec


class _TextOnlyError(Exception):
    """Says why a model takes no images. It is logged as a warning if something is wrong."""

    def __init__(self, reason: str, level: int = logging.WARNING) -> None:
        super().__init__(reason)
        self.level = level


def describe_vision(
    source: "ModelSource", repository: "Repository", settings: EngineSettings, registry: Registry
) -> VisionSource | str:
    """Return how the model takes images, or else the reason why it takes none."""
    wrapper = source.config.get("wrapper_config", {})
    if not wrapper.get("vision_config"):
        return NO_TOWER
    if source.pooling:
        return "It embeds or classifies, which Core does for text alone."
    if settings.language_model_only:
        return "It was started with --language-model-only."
    if not settings.max_images:
        return "It was started with a --limit-mm-per-prompt of 0."
    try:
        return _describe(source, wrapper, repository, settings, registry)
    except _TextOnlyError as reason:
        log.log(reason.level, "%s serves only text. %s", source.name, reason)
        return str(reason)


def make_processor(source: "ModelSource", registry: Registry) -> "ImageProcessor | None":
    if isinstance(vision := source.vision, str):
        return None
    kind = registry.load(registry.vision[vision.model_type].processor)
    return kind(source.config["wrapper_config"], vision.options)


def _describe(
    source: "ModelSource",
    wrapper: dict[str, Any],
    repository: "Repository",
    settings: EngineSettings,
    registry: Registry,
) -> VisionSource:
    model_type, given = str(wrapper.get("model_type")), settings.mm_processor_kwargs
    if not (entry := registry.vision.get(model_type)):
        raise _TextOnlyError(
            f"No plugin provides the vision tower of the model type {printable(model_type)}; "
            f"there are those of {', '.join(sorted(registry.vision)) or 'no type'}.",
            logging.INFO,
        )
    if source.fallback:
        raise _TextOnlyError(
            "A model that runs on transformers' code takes no images.", logging.INFO
        )
    options: dict[str, Any] = _read_options(repository) | given
    if not find_spec("PIL"):
        raise _TextOnlyError("Images need Pillow, the `images` extra: pip install pillow")
    kind = registry.load(entry.processor)
    for name in given.keys() - set(kind.tunable):
        raise StartupError(
            f"--mm-processor-kwargs takes {', '.join(kind.tunable)} for this model, not {name!r}."
        )
    try:
        processor: ImageProcessor = kind(wrapper, options)
        shape, grid = processor.largest_tile(source.max_len)
        limit = max(_MAX_CPU_PIXELS, options.get("min_pixels") or 0)
        by_default = "max_pixels" in kind.tunable and not given.keys() & {"max_pixels", "size"}
        if by_default and math.prod(shape) > _COLOURS * limit and _runs_on_cpu(settings, registry):
            processor = kind(wrapper, options := options | {"max_pixels": limit})
            shape, grid = processor.largest_tile(source.max_len)
            log.info(
                "On a CPU, images are scaled down to at most %d pixels. For more, set max_pixels "
                "in --mm-processor-kwargs, and raise --step-timeout.",
                limit,
            )
        spec = VisionSpec(
            *_scale_and_shift(processor.normalization), shape, grid, processor.two_way
        )
    except Exception as error:
        problem = f"The options of its image processor are not valid: {summarize(error)}."
        if given:
            raise StartupError(f"{problem} Check --mm-processor-kwargs.") from None
        raise _TextOnlyError(problem) from None
    if not 0 <= processor.image_token < source.config["vocab_size"]:
        raise _TextOnlyError(f"Its image token, {processor.image_token}, is not in its vocabulary.")
    return VisionSource(model_type, options, spec)


def _runs_on_cpu(settings: EngineSettings, registry: Registry) -> bool:
    try:
        return platform_of_ranks(registry, settings).count is None
    except StartupError:  # `core plan` may be asked about a GPU that this host lacks
        return False


def _read_options(repository: "Repository") -> dict[str, Any]:
    """transformers keeps them in a file of their own, or nested in the whole processor's."""
    try:
        options = (repository.read_json("processor_config.json") or {}).get("image_processor")
        options = options or repository.read_json("preprocessor_config.json")
    except StartupError as error:
        raise _TextOnlyError(str(error)) from None
    if not isinstance(options, dict):
        reason = "It has no preprocessor_config.json. Copy that of its base model."
        raise _TextOnlyError(reason, logging.INFO)
    return options


def _scale_and_shift(stated: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    def by_colour(value: Any) -> list[float]:
        return [*map(float, value if isinstance(value, list | tuple) else [value] * _COLOURS)]

    factor = float(stated.rescale_factor) if stated.do_rescale else 1
    moments = (stated.image_mean, stated.image_std) if stated.do_normalize else (0, 1)
    colours = list(zip(*map(by_colour, moments), range(_COLOURS), strict=True))
    return tuple(factor / std for _, std, _ in colours), tuple(-m / std for m, std, _ in colours)
