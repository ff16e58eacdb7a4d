"""Decides whether a model embeds or classifies in place of generating, and how. Imports no torch.

Flags come first, then sentence-transformers' files, and then the name of the architecture.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from msgspec import Struct, structs

from core.errors import StartupError, UnsupportedModelError, printable, summarize
from core.loading.config import Config
from core.loading.sentence_transformers import DenseModule, Pipeline, read_pipeline
from core.plugins import Registry
from core.settings import EngineSettings
from core.settings.pooling import PoolerConfig, PoolingMode

if TYPE_CHECKING:
    from core.loading.repository import Repository

log = logging.getLogger(__name__)

Activation = Literal["identity", "normalize", "sigmoid", "softmax"]

_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}


class TextFormat(Struct, frozen=True):
    """How a pooling model expects its texts to be written."""

    prompts: dict[str, str] = {}
    """Instructions that go before a text, by name."""
    default_prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    template_variables: dict[str, Any] | None = None
    """Set if every text goes through the chat template."""
    content_parts: bool = False
    """Whether that template takes a message's content as a list of parts."""


class Pooling(Struct, frozen=True):
    """How a model turns a prompt into one vector."""

    modes: list[PoolingMode]
    """The vectors of several modes are concatenated."""
    encoder: bool
    width: int
    """The length of the result."""
    activation: Activation
    """The front end applies it, so that each request can choose."""
    use_activation: bool = True
    labels: list[str] = []
    """A classifier has one for each value. An embedding model has none."""
    dense: list[DenseModule] = []
    score_tokens: list[int] = []
    """If set, the result is the first one's logit, less that of any second one."""
    dimensions: int | None = None
    max_len: int | None = None
    """The length that it was trained for, which is the default of --max-model-len."""
    text: TextFormat = TextFormat()

    @property
    def has_own_classifier(self) -> bool:
        """Whether the model's sequence-classification head makes the result."""
        return bool(self.labels) and not (self.dense or self.score_tokens)

    @property
    def reuses_prefixes(self) -> bool:
        """Any mode but the last token's needs hidden states, which no cache has."""
        return not self.encoder and self.modes == ["lasttoken"]

    def __str__(self) -> str:
        result = f"{self.width} {'label' if self.labels else 'dimension'}{'s' * (self.width > 1)}"
        activation = self.activation if self.use_activation else "identity"
        return f"{' and '.join(self.modes)}, to {result}, with the activation {activation}"


def describe_pooling(
    repository: "Repository", config: Config, settings: EngineSettings, registry: Registry
) -> Pooling | None:
    """Return None for a model that generates."""
    name, architecture = repository.name, _architecture(config.get("wrapper_config") or config)
    entry = registry.models.get(architecture)
    encoder = bool(entry and entry.encoder)
    if settings.runner == "generate":
        if encoder:
            raise StartupError(f"{name} is an encoder, which cannot generate. Drop --runner.")
        return None
    found = read_pipeline(repository)
    classifies = architecture.endswith("ForSequenceClassification")
    classifies |= bool(config.get("classifier_from_token"))
    asked = settings.runner == "pooling" or settings.convert in ("embed", "classify")
    headless = not entry and _is_headless(architecture, config, registry)
    if not (found or encoder or classifies or asked or headless):
        if settings.pooler_config:
            raise StartupError(f"{name} generates text. For --pooler-config, add --runner pooling.")
        return None
    _check_supported(name, config, encoder, settings)

    pipeline = found or Pipeline()
    if pipeline.modes or pipeline.score_tokens:
        scores = any(each.module_output_name == "scores" for each in pipeline.dense)
        classifies = scores or bool(pipeline.score_tokens)
    if settings.convert in ("embed", "classify") and classifies != (settings.convert == "classify"):
        classifies = not classifies
        pipeline = Pipeline(pipeline.transformer)  # the other modules are for the other task
    overrides = settings.pooler_config or PoolerConfig()
    modes = [overrides.pooling_type] if overrides.pooling_type else pipeline.modes
    modes = modes or ["cls" if encoder else "lasttoken"]
    pooling = Pooling(
        modes,
        encoder,
        _width_after(name, len(modes) * config["hidden_size"], pipeline.dense),
        "normalize",
        use_activation=pipeline.normalizes or not pipeline.modes,
        dense=pipeline.dense,
        dimensions=overrides.dimensions or pipeline.options.truncate_dim,
        max_len=_trained_length(repository, pipeline) if found or encoder else None,
        text=_text_format(pipeline),
    )
    if classifies:
        pooling = _as_classifier(pooling, repository, config, pipeline)
    if overrides.use_activation is not None:
        pooling = structs.replace(pooling, use_activation=overrides.use_activation)
    if pooling.dimensions and (pooling.labels or pooling.dimensions > pooling.width):
        raise StartupError(
            f"dimensions is {pooling.dimensions}, but {name} pools by {pooling}. Correct "
            "--pooler-config."
        )
    log.info("Pooling: %s", pooling)
    return pooling


def pooling_config(config: Config, pooling: Pooling, registry: Registry) -> Config:
    """A pooling model's config, with the class and the 16-bit type that it runs in.

    A decoder that was saved with no head, or with a classifier, is run by the class that generates.
    """
    if pooling.encoder and config.get("dtype") in (None, "float32"):
        config = config | {"dtype": "float16"}  # bf16 would leave a vector two or three digits
    if registry.models.get(_architecture(config)) or "wrapper_config" in config:
        return config
    causal = _causal_architecture(config)
    return config | {"architectures": [causal]} if causal in registry.models else config


def no_native_class(name: str, architecture: str, registry: Registry) -> UnsupportedModelError:
    encoders = sorted(each.name for each in registry.models.values() if each.encoder)
    return UnsupportedModelError(
        f"{name} would run as a {printable(architecture)} through transformers' code, which only "
        "generates here. To embed or classify, a model needs a class of a plugin's own: a decoder "
        f"that `core plugins` lists, or one of {', '.join(encoders)}.{registry.faults()}"
    )


def dense_weights(pooling: Pooling | None, repository: "Repository") -> list[Path]:
    """The weight files of the Dense modules, which need not be downloaded yet."""
    files = [f"{each.folder}/model.safetensors" for each in pooling.dense] if pooling else []
    for file in files:
        if not repository.files(file):
            raise StartupError(
                f"{repository.name} has no {file}. Load the model with sentence-transformers and "
                "save it again, which writes that file."
            )
    if files and repository.weights()[0].suffix != ".safetensors":
        raise StartupError(f"{repository.name} has Dense modules, so save it as safetensors.")
    return [repository.folder / file for file in files]


def _architecture(config: Config) -> str:
    named = config.get("architectures")
    return str(named[0] if named and isinstance(named, list) else named)


def _causal_architecture(config: Config) -> str | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(config.get("model_type")))


def _is_headless(architecture: str, config: Config, registry: Registry) -> bool:
    """Whether it is one of Core's decoders without the LM head, such as a `Qwen3Model`."""
    if not architecture.endswith("Model") or "wrapper_config" in config:
        return False
    causal = _causal_architecture(config) or ""
    return causal in registry.models and causal.startswith(architecture.removesuffix("Model"))


def _check_supported(name: str, config: Config, encoder: bool, settings: EngineSettings) -> None:
    if not isinstance(config.get("hidden_size"), int):
        raise UnsupportedModelError(f"The config of {name} has no hidden_size to pool.")
    two_way = config.get("is_causal") is False or config.get("use_bidirectional_attention") is True
    if two_way and not encoder:
        raise UnsupportedModelError(
            f"{name} is a decoder with two-way attention, and Core's decoders are causal. Choose "
            "an encoder, or a causal embedding model."
        )
    if settings.speculative_config:
        raise StartupError(f"{name} generates no tokens to draft. Drop --speculative-config.")
    if settings.kv_transfer_config:
        raise StartupError(f"{name} has no decoding to hand on. Drop --kv-transfer-config.")
    if settings.enable_dp_attention:
        raise StartupError("--enable-dp-attention is only for generating. Use -dp without it.")


def _width_after(name: str, width: int, dense: list[DenseModule]) -> int:
    for module in dense:
        if module.in_features != width:
            raise StartupError(
                f"{module.folder} of {name} takes {module.in_features} values, but would get "
                f"{width}. Check its config.json, and any --pooler-config."
            )
        width = module.out_features
    return width


def _as_classifier(
    pooling: Pooling, repository: "Repository", config: Config, pipeline: Pipeline
) -> Pooling:
    tokens = pipeline.score_tokens
    if words := config.get("classifier_from_token"):
        tokens = _token_ids(repository, words)[::-1]
        pipeline = Pipeline()  # these are vLLM's flags, whose users expect its probability
    if max(tokens, default=0) >= config["vocab_size"]:
        raise StartupError(f"{repository.name} scores by the ids {tokens}, beyond its vocabulary.")
    names = {int(index): str(label) for index, label in (config.get("id2label") or {}).items()}
    width = 1 if tokens else pooling.width if pooling.dense else len(names)
    labels = [names.get(index, f"LABEL_{index}") for index in range(width)]
    activation = _classifier_activation(repository.name, config, pipeline, width)
    changes = {"activation": activation, "use_activation": True, "score_tokens": tokens}
    return structs.replace(pooling, width=width, labels=labels, **changes)


def _classifier_activation(name: str, config: Config, pipeline: Pipeline, width: int) -> Activation:
    stated = (
        pipeline.options.activation_fn
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if stated:
        if not (activation := _ACTIVATIONS.get(str(stated).rpartition(".")[2])):
            raise UnsupportedModelError(
                f"{name} ends with the activation {printable(str(stated))}, and Core has only "
                f"{', '.join(_ACTIVATIONS)}."
            )
        return activation
    if (problem := config.get("problem_type")) == "regression":
        return "identity"
    return "sigmoid" if width == 1 or problem == "multi_label_classification" else "softmax"


def _token_ids(repository: "Repository", words: Any) -> list[int]:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(repository.tokenizer_folder() / "tokenizer.json"))
    except Exception as error:
        raise StartupError(
            f"classifier_from_token needs the tokenizer.json of {repository.name}: "
            f"{summarize(error)}"
        ) from None
    ids = [tokenizer.token_to_id(str(word)) for word in words] if isinstance(words, list) else []
    if len(ids) not in (1, 2) or None in ids:
        raise StartupError(
            'classifier_from_token should be one or two tokens of the vocabulary, such as ["no", '
            f'"yes"], and not {words!r}.'
        )
    return cast("list[int]", ids)


def _trained_length(repository: "Repository", pipeline: Pipeline) -> int | None:
    stated = (repository.read_json("tokenizer_config.json") or {}).get("model_max_length")
    usable = isinstance(stated, int) and 1 < stated < 1 << 31  # 1e30 stands for no limit
    return pipeline.transformer.max_seq_length or (stated if usable else None)


def _text_format(pipeline: Pipeline) -> TextFormat:
    module, options = pipeline.transformer, pipeline.options
    prompts = {name: text or "" for name, text in options.prompts.items()}
    message, variables = module.modality_config.get("message"), module.processing_kwargs or {}
    return TextFormat(
        prompts,
        prompts.get(options.default_prompt_name or "", ""),
        pipeline.include_prompt,
        module.do_lower_case,
        None if message is None else variables.get("chat_template", {}),
        (message or {}).get("format") == "structured",
    )
