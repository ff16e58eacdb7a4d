"""The records that hooks return.

Code is named by a `"module:attribute"` path and imported only when it is needed, so that an entry
module loads anywhere and a kernel can be imported in a disposable process first.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from core.platforms import Platform
    from core.settings import EngineSettings


class NotApplicableError(Exception):
    """Raised by a platform's probe when this machine does not have its hardware."""


@dataclass(frozen=True)
class Finding:
    """A line of `core doctor`."""

    topic: str
    detail: str
    level: Literal["ok", "warning", "fault"] = "ok"
    fix: str = ""


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """The base of the records that have a name, which only one plugin may take."""

    override: bool = False
    """Whether it replaces another plugin's record of this name. Otherwise that is an error."""


@dataclass(frozen=True)
class PlatformEntry(Declaration):
    """A kind of device."""

    name: str
    load: str
    """A subclass of `core.platforms.Platform`."""
    _: KW_ONLY
    probe: Callable[[], str]
    """Describes the hardware, quickly and without torch. Raises `NotApplicableError` if there is
    none. Any other exception means present but unusable, which stops a start."""
    priority: int = 0
    """`--platform auto` takes the highest that applies."""
    diagnose: Callable[[], Iterable[Finding]] | None = None
    """For `core doctor`: all that the probe checks, and more. Raises as it does if there is no
    hardware. Its warnings are logged at every start."""
    targets: tuple[str, ...] = ()
    """The devices that it can emulate and compile for, on any machine."""
    devices: tuple[str, ...] = ()
    """The products that `core plan --gpu` can plan for, in lower case."""
    count: Callable[[], int] | None = None
    """How many devices are visible. None if ranks share the host's processor."""
    visibility: tuple[str, ...] = ()
    """The variables that choose among a host's devices, beginning with the one applied last."""


def _always_fits(spec: Any, platform: "Platform") -> None:
    return None


@dataclass(frozen=True)
class Kernel(Declaration):
    """An implementation of an op, or an attention backend."""

    op: str
    provider: str
    load: str
    """A function with the op's signature; for attention, an `AttentionBackend` subclass. A
    keyword parameter `settings`, annotated with a `PluginSettings` class, is given an instance."""
    _: KW_ONLY
    platforms: tuple[str, ...]
    priority: int = 0
    check: Callable[[Any, "Platform"], str | None] = _always_fits
    """Given the op's spec for one layer, returns why the kernel does not fit, or None."""
    repack: str | None = None
    """A function from a `Weight` to the same weight in the kernel's own layout."""
    capturable: bool = True
    """False if a captured step cannot replay it. It then runs between the captured pieces."""
    supports: tuple[str, ...] = ()
    """The spec features newer than API 1 that it implements: fields such as "sinks" and
    "cache.ratio", and values such as "kind=relu2". It is never offered a spec with any other."""
    trial_sizes: tuple[int, ...] | Callable[[Any, "Platform"], Iterable[int]] | None = None
    """Token counts that its trial adds to the op's usual ones, one for each code path, or a
    function of the spec and the platform that returns them. For an attention backend, each is a
    number of decoding requests. The default on an accelerator is a range of powers of two."""

    @property
    def name(self) -> str:
        return f"{self.op}={self.provider}"


@dataclass(frozen=True)
class ModelEntry(Declaration):
    """A model class, for one architecture."""

    name: str
    """The architecture, as config.json gives it."""
    load: str
    """A subclass of `core.layers.Model`."""
    _: KW_ONLY
    selftest: str | None = None
    """A sequence of `core.testing.ModelCase`, which `core selftest` serves."""
    prompt_format: str | None = None
    """A function that writes chat prompts, for checkpoints that ship no chat template."""
    encoder: bool = False
    """Whether it attends both ways. It then only embeds or classifies, and gets each prompt whole.
    In a pair of texts, a token of segment s comes as its id plus s times `vocab_size`."""
    reserved_positions: Callable[[Mapping[str, Any]], int] | None = None
    """Given the config: how many of its `max_position_embeddings` no token can have."""


@dataclass(frozen=True)
class VisionEntry(Declaration):
    """How the multimodal checkpoints of one type take images. Their decoder is a `ModelEntry`."""

    name: str
    """The `model_type` at the top of config.json."""
    _: KW_ONLY
    processor: str
    """A subclass of `core.ImageProcessor`."""
    tower: str
    """A subclass of `core.layers.VisionTower`."""


@dataclass(frozen=True)
class QuantFormatEntry(Declaration):
    """A way to store weights."""

    name: str
    _: KW_ONLY
    reads: str | None = None
    """For checkpoints whose `quant_method` is this name: a `core.weights.WeightFormat`, built from
    the checkpoint and its `quantization_config`."""
    makes: str | None = None
    """For `-q NAME`: a `WeightFormat`, built from the checkpoint's own format and the settings."""
    selftest: str | None = None
    """A sequence of `core.testing.FormatCase`, in which `core selftest` stores its models."""
    fit_priority: int | None = None
    """If set, a model that does not fit is planned in this format too. Formats are tried from the
    highest priority down, and the first that fits is suggested."""
    extends: str | None = None
    """Another `quant_method`, some of whose modules this reads in place of that method's own
    format. If that is installed, `reads` is given it as a third argument, for the other modules."""
    config_file: str | None = None
    """A JSON file beside config.json that may hold this format's `quantization_config`."""
    aliases: tuple[str, ...] = ()
    """Other names that -q accepts for a checkpoint in this format. They change nothing."""


@dataclass(frozen=True)
class ContainerEntry(Declaration):
    """A kind of file that holds a whole model: its config, its tokenizer and its weights.

    A large one may be split into files named `NAME-00001-of-00003.SUFFIX`. Each function below is
    given the paths of all of them, and raises `StartupError` if they are damaged or unsupported.
    """

    name: str
    load: str
    """A function of the paths that returns a `core.weights.Checkpoint`, whose tensors have
    transformers' names."""
    _: KW_ONLY
    suffix: str
    """How its files' names end, with the dot."""
    write_config: str
    """A function of the paths and a folder, in which it writes `config.json` and, if it has one,
    `generation_config.json`. It runs in the front end, so its module must not import torch."""
    write_tokenizer: str
    """The same for the tokenizer's files. It is called only if they are needed."""
    ignores: tuple[str, ...] = ()
    """Globs for the names of files that have the suffix but hold no model."""
    header_bytes: int = 0
    """If set, a model can be checked and planned from that many bytes at the start of each file,
    and zeros for the rest. Core does that before it downloads them."""


@dataclass(frozen=True)
class OutputParserEntry(Declaration):
    """A syntax in which models write reasoning or tool calls."""

    kind: Literal["reasoning", "tool_call"]
    syntax: str
    """As --reasoning-parser or --tool-call-parser names it."""
    load: str
    """An instance of `core.parsers.ReasoningSyntax` or `core.parsers.ToolSyntax`."""
    _: KW_ONLY
    recognizes: Callable[[str, Mapping[str, Any]], bool] | None = None
    """Given the chat template, which may be empty, and config.json: whether the model writes it."""
    priority: int = 0
    """With no flag, the highest that recognizes the model is taken."""

    @property
    def name(self) -> str:
        return f"{self.kind}={self.syntax}"


@dataclass(frozen=True)
class LogitsProcessorEntry(Declaration):
    """A change that requests may ask for to their logits, before they sample."""

    name: str
    load: str
    """An op made by `core.ops.logits_processor`. Kernels implement it as they do any op."""
    _: KW_ONLY
    arguments: str | None
    """A function from a `core.ProcessorRequest` to that request's arguments, or to None if it does
    not use the processor. It runs in the front end, and may raise `InvalidRequestError`. Only the
    grammar's processor has none: its masks come from the scheduler."""
    order: int = 5
    """They run in ascending order, with the penalties at 0."""
    applies_filters: bool = False
    """Whether it applies `min_p`, `top_k` and `top_p` itself, so that the sampler must not."""


@dataclass(frozen=True)
class ConnectorEntry(Declaration):
    """A KV connector: a place beyond the device where pages of the cache are kept or fetched."""

    name: str
    load: str
    """A subclass of `core.connectors.WorkerConnector`."""
    _: KW_ONLY
    enabled: Callable[["EngineSettings"], bool]
    """Whether the settings turn it on. Several connectors may be on at once."""


@dataclass(frozen=True)
class DrafterEntry(Declaration):
    """A method of speculative decoding."""

    name: str
    """The `method` of --speculative-config."""
    load: str
    """A subclass of `core.speculation.Drafter`."""
    _: KW_ONLY
    has_checkpoint: bool = False
    """Whether --speculative-config names a `model` for it."""
    load_model: str | None = None
    """A `core.layers.Model` for that checkpoint, built from its config and the target's model.
    Without one, the checkpoint is an ordinary language model."""
    read_config: str | None = None
    """For `load_model`: a function from the checkpoint's config.json and the target's config to a
    flat config. It runs in the front end, and raises `StartupError` if the two do not suit."""
    recognizes: Callable[[Mapping[str, Any]], bool] | None = None
    """Given a config.json: whether the checkpoint is one for this method."""


@dataclass(frozen=True)
class Command(Declaration):
    """A subcommand of `core`."""

    name: str
    load: str
    """A function of the settings and the registry, which returns the exit status."""
    _: KW_ONLY
    help: str
    settings: str = "core.settings:Settings"
    """A subclass of `core.settings.Settings`, from whose fields the flags are made."""
    also_takes: str | None = None
    """Another command, whose flags it accepts so that a command line can be reused."""
    spans_ranks: bool = False
    """Under torchrun, it runs in the first process only, and the others become its ranks."""


@dataclass(frozen=True)
class SettingsEntry:
    """Settings of a plugin's own."""

    load: str
    """A subclass of `core.settings.PluginSettings`. It is imported wherever the plugin is, so its
    module must not import torch."""

    @property
    def name(self) -> str:
        return self.load
