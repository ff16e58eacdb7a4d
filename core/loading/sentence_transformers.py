"""Reads the files in which sentence-transformers says how a model's vectors are made."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from core.errors import StartupError, UnsupportedModelError, printable
from core.settings.pooling import PoolingMode

if TYPE_CHECKING:
    from core.loading.repository import Repository

T = TypeVar("T")
_Positive = Annotated[int, Meta(ge=1)]
_TokenId = Annotated[int, Meta(ge=0)]

_MODE_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""How older files choose modes, in the order in which their vectors are concatenated."""
_MAY_FOLLOW = {
    "": ("Transformer",),
    "Transformer": ("Pooling", "LogitScore"),
    "Pooling": ("Dense", "Normalize"),
    "Dense": ("Dense", "Normalize"),
}


class _Module(Struct):
    """An entry of modules.json."""

    type: str
    path: Annotated[str, Meta(pattern=r"^(\w[\w.-]*)?$")] = ""


class _PoolingModule(Struct):
    """The config of a Pooling module."""

    pooling_mode: PoolingMode | list[PoolingMode] = []
    include_prompt: bool = True


class _LogitScoreModule(Struct):
    """The config of a LogitScore module, which scores by one or two of the LM head's logits."""

    true_token_id: _TokenId
    false_token_id: _TokenId | None = None


class DenseModule(Struct, frozen=True):
    """The config of a Dense module, whose weights are in a file of its own `folder`."""

    in_features: _Positive
    out_features: _Positive
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    module_output_name: str | None = None
    use_residual: bool = False
    folder: str = ""


class TransformerModule(Struct):
    """sentence_bert_config.json, which says how texts become tokens."""

    max_seq_length: _Positive | None = None
    do_lower_case: bool = False
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[str, dict[str, Any]] | None = None


class ModelOptions(Struct):
    """config_sentence_transformers.json."""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: _Positive | None = None


@dataclass
class Pipeline:
    """The modules that sentence-transformers would run for a checkpoint."""

    transformer: TransformerModule = field(default_factory=TransformerModule)
    options: ModelOptions = field(default_factory=ModelOptions)
    modes: list[PoolingMode] = field(default_factory=list)
    include_prompt: bool = True
    dense: list[DenseModule] = field(default_factory=list)
    normalizes: bool = False
    score_tokens: list[int] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    """The subfolders that hold the modules' own files."""


def read_pipeline(repository: "Repository") -> Pipeline | None:
    """Return None for a checkpoint that has no modules.json."""
    if repository.read_document("modules.json") is None:
        return None
    pipeline = Pipeline(
        _read(repository, "sentence_bert_config.json", TransformerModule, required=False),
        _read(repository, "config_sentence_transformers.json", ModelOptions, required=False),
    )
    previous = ""
    for module in _read(repository, "modules.json", list[_Module]):
        if module.path:
            pipeline.folders.append(module.path)
        package, _, kind = module.type.rpartition(".")
        ours = package.partition(".")[0] == "sentence_transformers"
        if ours and kind == "Dropout":
            continue
        if not ours or kind not in _MAY_FOLLOW.get(previous, ()):
            raise UnsupportedModelError(
                f"modules.json of {repository.name} has {printable(module.type)} "
                f"{f'after {previous}' if previous else 'first'}. Core runs sentence-transformers' "
                "Transformer, and then either LogitScore, or Pooling, any Dense and Normalize."
            )
        _add_module(pipeline, repository, kind, module.path)
        previous = kind
    return pipeline


def _add_module(pipeline: Pipeline, repository: "Repository", kind: str, folder: str) -> None:
    file = f"{folder or '.'}/config.json"
    if kind == "Pooling":
        pooling, flags = _read(repository, file, _PoolingModule), repository.read_json(file) or {}
        named = pooling.pooling_mode or [
            mode for key, mode in _MODE_FLAGS.items() if flags.get(key)
        ]
        pipeline.modes = (named or ["mean"]) if isinstance(named, list) else [named]
        pipeline.include_prompt = pooling.include_prompt
    elif kind == "Dense":
        dense = _read(repository, file, DenseModule)
        pipeline.dense.append(msgspec.structs.replace(dense, folder=folder))
    elif kind == "LogitScore":
        score = _read(repository, file, _LogitScoreModule)
        tokens = (score.true_token_id, score.false_token_id)
        pipeline.score_tokens = [token for token in tokens if token is not None]
    elif kind == "Normalize":
        pipeline.normalizes = True


def _read(repository: "Repository", file: str, kind: type[T], required: bool = True) -> T:
    if (document := repository.read_document(file)) is None and required:
        raise StartupError(
            f"{repository.name} has no {file}, which its modules.json needs. Copy the model with "
            "its subfolders."
        )
    try:
        return msgspec.convert({} if document is None else document, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{file} of {repository.name} is not valid: {error}.") from None
