"""Reads a LoRA adapter that PEFT wrote, as plain data. Imports no torch."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
import regex
import safetensors
from msgspec import Struct

from core.errors import CoreError, printable, summarize
from core.loading.repository import Repository
from core.settings import EngineSettings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_FILE_BYTES = 32 << 30
DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}

_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])(?:\.default)?\.weight|embedding_([AB])(?:\.default)?)")
_WRAPPER = ".base_layer"
_MATCH_SECONDS = 1
_MAX_REPEATS = 10_000
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QALoRA",
    "use_bdlora": "block-diagonal LoRA",
    "lora_bias": "a bias of its own",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trainable tokens",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class AdapterError(CoreError):
    """An adapter cannot be served. The message is a sentence about "it"."""


class StoredTensor(Struct, frozen=True):
    """A tensor of an adapter's file, under its name there."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: bytes


class StoredUpdate(Struct, frozen=True):
    """The update of one module, which is `scale` * B A.

    For a stack of experts, `module` names the parameter, such as `mlp.experts.down_proj`.
    """

    module: str
    rank: int
    scale: float
    a: StoredTensor
    b: StoredTensor
    maybe_transposed: bool = False
    """Before 0.19.1, PEFT trained most models' stacks of experts with A and B in each other's
    roles. This is set for a stack that may have been written so."""


@dataclass(frozen=True)
class StoredAdapter:
    """All that an adapter's files hold."""

    digest: str
    """A hash of the updates, which is equal for adapters that compute the same."""
    updates: list[StoredUpdate]
    others: dict[str, StoredTensor]
    """The other tensors, by the base model's names. PEFT saves a copy of an adapted embedding."""


class _Config(Struct):
    """The keys of adapter_config.json that decide the updates, with PEFT's defaults."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_parameters: list[str] | None = None
    peft_version: str | None = None

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"\d{1,9}", self.peft_version or "")[:3])

    def parameters_of(self, module: str) -> list[str]:
        """The paths of the targeted parameters that the module may have, in PEFT's order."""
        paths = {
            path
            for target in self.target_parameters or ()
            if f".{(path := module + '.' + target.rpartition('.')[2])}".endswith(f".{target}")
        }
        return sorted(paths, key=lambda path: (path.endswith(".down_proj"), path))

    def rank_and_scale(self, path: str) -> tuple[int, float]:
        rank = _first_match(self.rank_pattern, path, self.r)
        alpha = _first_match(self.alpha_pattern, path, self.lora_alpha)
        if rank < 1 or not math.isfinite(alpha):
            raise AdapterError(f"Its {CONFIG} gives {path} the rank {rank} and the alpha {alpha}.")
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter(path: str, settings: EngineSettings) -> StoredAdapter:
    """Read an adapter from a folder or the hub. Raises CoreError for one that cannot be served."""
    try:
        repository = Repository(path, None, settings.download_dir, settings.download_timeout)
        config, tensors = _read_config(repository), _read_tensors(repository)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise AdapterError(f"Its files cannot be read: {summarize(error)}.") from None

    factors, others = defaultdict[str, dict[str, StoredTensor]](dict), {}
    for tensor in tensors:
        name = tensor.name.removeprefix("base_model.model.")
        if match := _FACTOR.fullmatch(name):
            factors[match[1]][match[2] or match[3]] = tensor
        else:
            others[name.replace(_WRAPPER, "")] = tensor
    if not factors:
        raise AdapterError(f"Its {WEIGHTS} has no lora_A or lora_B tensor. Save it again.")
    updates = [_update(module, factors, config) for module in sorted(factors)]
    if (widest := max(updates, key=lambda update: update.rank)).rank > settings.max_lora_rank:
        raise AdapterError(
            f"It has the rank {widest.rank} in {widest.module}, and --max-lora-rank is "
            f"{settings.max_lora_rank}. Start with --max-lora-rank {widest.rank}."
        )
    digest = hashlib.sha256()
    for update in updates:
        digest.update(msgspec.msgpack.encode(update))
    return StoredAdapter(digest.hexdigest(), updates, others)


def list_names(names: Iterable[str]) -> str:
    """The first few of some tensors' names, for a message."""
    first, *rest = sorted(names)
    shown = ", ".join(printable(name[:200]) for name in (first, *rest[:2]))
    return shown + (f" and {len(rest) - 2} more" if len(rest) > 2 else "")


def _read_config(repository: Repository) -> _Config:
    if (values := repository.read_json(CONFIG)) is None:
        raise AdapterError(f"It has no {CONFIG}. Name the folder that PEFT's save_pretrained made.")
    merge = "Merge it into the model with PEFT's merge_and_unload(), and serve that."
    if (kind := str(values.get("peft_type") or "LORA")).upper() != "LORA":
        raise AdapterError(f"Its peft_type is {kind[:40]!r}, and only LORA is supported. {merge}")
    for key, feature in _UNSUPPORTED.items():
        if values.get(key):
            raise AdapterError(f"It uses {feature} ({key}), which is not supported. {merge}")
    if (start := str(values.get("init_lora_weights")).lower()).startswith(_CHANGE_THE_BASE):
        raise AdapterError(
            f"Its init_lora_weights is {start[:40]!r}, which changes the base model's weights. "
            f"Convert it to a plain LoRA when you save it. Or: {merge}"
        )
    try:
        return msgspec.convert(values, _Config, strict=False)
    except msgspec.ValidationError as error:
        raise AdapterError(f"Its {CONFIG} is not valid: {error}.") from None


def _read_tensors(repository: Repository) -> list[StoredTensor]:
    files, path = repository.files(), repository.folder / WEIGHTS
    if WEIGHTS not in files:
        pickled = " It has only adapter_model.bin." * ("adapter_model.bin" in files)
        raise AdapterError(f"It has no {WEIGHTS}.{pickled} Save it with a current PEFT.")
    if repository.snapshot:
        repository.snapshot.fetch([path])
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise AdapterError(f"Its {WEIGHTS} should be a file of at most {MAX_FILE_BYTES >> 30} GiB.")
    tensors = []
    for name, stored in safetensors.deserialize(path.read_bytes()):
        if stored["dtype"] not in DTYPES:
            raise AdapterError(
                f"Its tensor {list_names([name])} is {stored['dtype']}, not a float."
            )
        dtype, shape = DTYPES[stored["dtype"]], tuple(stored["shape"])
        tensors.append(StoredTensor(name, dtype, shape, bytes(stored.pop("data"))))
    return tensors


def _update(
    module: str, factors: dict[str, dict[str, StoredTensor]], config: _Config
) -> StoredUpdate:
    own = factors[module]
    if len(own) < 2:
        ((side, tensor),) = own.items()
        other = "B" if side == "A" else "A"
        raise AdapterError(f"Its tensor {list_names([tensor.name])} has no lora_{other} beside it.")
    # PEFT wraps a module once for each parameter that it adapts, the first one innermost.
    bare, depth = module.replace(_WRAPPER, ""), module.count(_WRAPPER)
    parameters = config.parameters_of(bare)
    if bare.rpartition(".")[2] == "experts" and depth < len(parameters):
        path, old = parameters[-1 - depth], config.version < (0, 19, 1)
        return StoredUpdate(path, *config.rank_and_scale(path), own["A"], own["B"], old)
    path = f"{module}.weight" if f"{module}.weight" in parameters else module
    return StoredUpdate(module, *config.rank_and_scale(path), own["A"], own["B"])


def _first_match(patterns: dict[str, Any] | None, path: str, default: Any) -> Any:
    """As in PEFT, a pattern is a regular expression for the last components of a module's path."""
    for pattern, value in (patterns or {}).items():
        try:
            if _compile(pattern).fullmatch(path, timeout=_MATCH_SECONDS):
                return value
        except TimeoutError:
            message = f"Its pattern {pattern[:200]!r} takes too long to match. Simplify it."
            raise AdapterError(message) from None
        except (regex.error, ValueError, OverflowError, RecursionError) as error:
            raise AdapterError(f"Its pattern {pattern[:200]!r} is not valid: {error}.") from None
    return default


@lru_cache(4096)  # an adapter may have a pattern for each of its modules
def _compile(pattern: str) -> Any:
    """`regex` unrolls counted repeats as it compiles, which its timeout does not cover."""
    counts = re.findall(r"\{\s*(\d+)", pattern)
    if math.prod(max(1, int(count)) for count in counts) > _MAX_REPEATS:
        raise AdapterError(f"Its pattern {pattern[:200]!r} repeats too often. Simplify it.")
    return regex.compile(rf"(.*\.)?({pattern})")
