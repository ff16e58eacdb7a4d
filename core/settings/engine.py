"""The settings of the engine."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from core.settings.images import DEFAULT_MAX_IMAGES, Hosts, MediaLimits
from core.settings.lora import LoraSettings
from core.settings.model import ModelSettings
from core.settings.plugins import PluginSelection
from core.settings.pooling import PoolerConfig
from core.settings.speculation import SpeculativeConfig
from core.settings.transfer import KVTransferConfig
from core.settings.types import Count, ExpandedPath, FromJson, JsonObject, Lowercase, NameOrPath

_OFFLOADING_DIR_GIB = 64


def _assignments(value: Any) -> Any:
    if not isinstance(value, str | list):
        return value
    items = [value] if isinstance(value, str) else value
    pairs = [pair.partition("=") for item in items for pair in str(item).split(",")]
    if not all(op and provider for op, _, provider in pairs):
        raise ValueError(f"takes OP=PROVIDER, such as linear=reference, not {value!r}")
    return {op.strip(): provider.strip() for op, _, provider in pairs}


def _dtype(value: Any) -> Any:
    name = str(value).removeprefix("torch.")
    aliases = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "fp8_e4m3": "fp8"}
    return (aliases | {"float": "float32", "fp32": "float32"}).get(name, name)


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "core")


Ranks = Annotated[int, Field(ge=1, le=1024)]
Dtype = Annotated[Literal["auto", "float32", "float16", "bfloat16"], BeforeValidator(_dtype)]


class EngineSettings(LoraSettings, PluginSelection, ModelSettings):
    """The options of `LLM`, `AsyncLLM` and every command that runs a model."""

    short_flags: ClassVar[dict[str, str]] = {
        "quantization": "-q",
        "tensor_parallel_size": "-tp",
        "pipeline_parallel_size": "-pp",
        "data_parallel_size": "-dp",
    }
    help_groups: ClassVar[dict[str, tuple[str, ...]]] = {
        "common options": (
            *("tensor_parallel_size", "max_model_len", "gpu_memory_utilization", "max_num_seqs"),
            *("dtype", "kv_cache_dtype"),
        ),
        "the model and its files": ("load_format", "model_impl"),
        "prompts and answers": (
            *("tokenizer", "tokenizer_revision", "skip_tokenizer_init", "chat_template"),
            *("default_chat_template_kwargs", "allow_control_tokens", "reasoning_parser"),
            *("tool_call_parser", "generation_config", "override_generation_config", "seed"),
            "max_logprobs",
        ),
        "embedding, scoring and classification": ("runner", "convert", "pooler_config"),
        "images": (
            *("limit_mm_per_prompt", "allowed_media_domains", "max_image_bytes"),
            *("max_image_pixels", "mm_processor_kwargs"),
        ),
        "several devices": (
            *("pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel"),
            *("enable_dp_attention", "distributed_executor_backend", "kv_transfer_config"),
        ),
        "scheduling and the cache": (
            *("max_num_batched_tokens", "async_scheduling", "speculative_config"),
            *("enable_prefix_caching", "kv_cache_memory_bytes", "num_gpu_blocks_override"),
            *("kv_offloading_size", "kv_offloading_dir", "kv_offloading_dir_size"),
            "block_size",
        ),
        "platforms and kernels": (
            *("platform", "emulate", "kernel", "strict_kernels", "enforce_eager", "cache_dir"),
            "tuning_seconds",
        ),
        "RL rollouts": ("enable_sleep_mode",),
        "failures": ("step_timeout", "load_timeout", "max_restarts"),
    }

    tokenizer: NameOrPath | None = None
    """A name or folder to take the tokenizer from, in place of the model's."""

    tokenizer_revision: str | None = None
    """The branch, tag or commit of the tokenizer. Default: that of the model, if it is its own."""

    skip_tokenizer_init: bool = False
    """Load no tokenizer: prompts and outputs are token ids only."""

    chat_template: NameOrPath | None = None
    """A Jinja chat template, or a file that holds one, in place of the tokenizer's."""

    default_chat_template_kwargs: JsonObject = {}
    """Variables for the chat template, as JSON. A request's own override them."""

    allow_control_tokens: bool = False
    """Let text in chat messages, such as `<|im_end|>`, become control tokens."""

    reasoning_parser: Annotated[str, Lowercase] = "auto"
    """The syntax of the model's reasoning, or `none`. `auto` goes by the chat template."""

    tool_call_parser: Annotated[str, Lowercase] = "auto"
    """The syntax of the model's tool calls, or `none`. `auto` goes by the chat template."""

    limit_mm_per_prompt: MediaLimits = {}
    """The most images in a prompt, as JSON such as {"image": 4}. With 0 the vision tower is not
    loaded. Default: 100."""

    allowed_media_domains: Hosts = []
    """The hosts that images may be fetched from, or redirected to. Default: none, so that images
    must be data URLs."""

    max_image_bytes: Count = 32 << 20
    """The largest image file."""

    max_image_pixels: Annotated[Count, Field(le=160 << 20)] = 64 << 20
    """The most pixels in an image, before it is resized for the model."""

    mm_processor_kwargs: JsonObject = {}
    """Options of the model's image processor, as JSON such as {"max_pixels": 1000000}."""

    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    """`dummy` makes random weights from the config alone, for benchmarks."""

    model_impl: Annotated[Literal["auto", "native", "transformers", "vllm"], Lowercase] = "auto"
    """`auto` runs an architecture that no plugin provides through transformers' code.
    `transformers` always does so, and `native`, or vLLM's `vllm`, never."""

    runner: Annotated[Literal["auto", "generate", "pooling"], Lowercase] = "auto"
    """Whether the model generates text, or pools each prompt to a vector. `auto` goes by its
    architecture and by sentence-transformers' files."""

    convert: Annotated[Literal["auto", "none", "embed", "classify"], Lowercase] = "auto"
    """Embed or classify, whatever the checkpoint was saved for."""

    pooler_config: Annotated[PoolerConfig | None, FromJson] = None
    """Changes to the checkpoint's pooling, as JSON: {"pooling_type": "CLS", "LAST" or "MEAN",
    "use_activation": true or false, "dimensions": N}."""

    platform: Annotated[str, Lowercase] = "auto"
    """Where to run. `auto` takes the best that applies; `core plugins` lists them."""

    emulate: Annotated[str | None, Lowercase] = None
    """Run a GPU's own kernels on the CPU, very slowly, to check them. A target, such as gfx942."""

    tensor_parallel_size: Ranks = 1
    """Shard every layer across this many devices. Under torchrun, the default is every rank
    that -pp and -dp leave."""

    pipeline_parallel_size: Ranks = 1
    """Split the layers into this many pipeline stages."""

    data_parallel_size: Ranks = 1
    """Serve this many copies of the model behind one port."""

    enable_expert_parallel: bool = False
    """Give each rank whole experts, in place of a slice of every one."""

    enable_dp_attention: bool = False
    """Give each of the -tp times -dp ranks its own requests and cache. They share the experts."""

    distributed_executor_backend: Literal["mp", "ray", "torchrun"] | None = None
    """What starts the ranks. Default: torchrun if it started this command, and otherwise `mp`."""

    step_timeout: float = Field(default=60, ge=2)
    """Restart ranks that have work and make no progress for this many seconds."""

    load_timeout: float = Field(default=600, ge=2)
    """Give up on a start that makes no progress for this many seconds."""

    max_restarts: int = Field(default=5, ge=0)
    """Exit after this many restarts in a row with no request served."""

    dtype: Dtype = "auto"
    """Precision. On a CPU, `auto` keeps weights as stored, computes in fp32, caches in fp16.
    On a GPU it is the checkpoint's 16-bit type, or else bf16."""

    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "float32", "float16", "bfloat16"], BeforeValidator(_dtype)
    ] = "auto"
    """Precision of the KV cache. `auto` follows --dtype; `fp8` uses the checkpoint's scales."""

    kernel: Annotated[dict[str, str], BeforeValidator(_assignments)] = {}
    """OP=PROVIDER: take that op's kernel from that provider. May be repeated."""

    strict_kernels: bool = False
    """Refuse to start if a multiply, attention or MoE is left on the slow reference."""

    tuning_seconds: float | None = Field(default=None, ge=0, le=3600)
    """How long a model's first start on a GPU may tune its kernels' tiles. 0 skips it. Default:
    120."""

    enforce_eager: bool = False
    """Run every step eagerly, with no graph capture."""

    cache_dir: ExpandedPath = Field(default_factory=_default_cache_dir)
    """Where compiled kernels, tuned tiles and trial results are kept. Default: ~/.cache/core."""

    max_model_len: Annotated[
        Annotated[Count, Field(ge=2)] | None,
        BeforeValidator(lambda n: None if n in (-1, "-1", "auto") else n),
    ] = None
    """The most tokens in a prompt plus its output. Default: the model's limit, or less if
    the cache cannot hold that."""

    max_num_seqs: Annotated[Count, Field(le=1 << 16)] | None = None
    """The most requests that run at once. Default: set by the platform."""

    max_num_batched_tokens: Count | None = None
    """The most tokens in one step. Default: set by the platform."""

    async_scheduling: bool = True
    """Schedule the next step while this one runs."""

    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    """The share of the device's memory for weights, activations and cache. Default: set by the
    platform; on a CPU, a small cache."""

    kv_cache_memory_bytes: Count | None = None
    """The size of the KV cache, such as 2G, in place of --gpu-memory-utilization."""

    num_gpu_blocks_override: Count | None = None
    """The size of the KV cache in pages, in place of both of the above."""

    block_size: Count = 16
    """Tokens per page of the KV cache."""

    enable_prefix_caching: bool = True
    """Reuse the cached pages of prompts that share a prefix."""

    kv_offloading_size: float | None = Field(default=None, ge=0, le=1 << 20)
    """GiB of host memory, over all ranks, for the pages that the KV cache evicts."""

    kv_offloading_dir: Annotated[ExpandedPath | None, BeforeValidator(lambda p: p or None)] = None
    """A folder on a local disk in which to keep the KV cache's pages, also across restarts."""

    kv_offloading_dir_size: float = Field(default=_OFFLOADING_DIR_GIB, gt=0, le=1 << 30)
    """The most GiB that pages may take in that folder, whichever servers wrote them."""

    speculative_config: Annotated[SpeculativeConfig | None, FromJson] = None
    """Speculative decoding, as JSON: {"num_speculative_tokens": N} with a "method" of "ngram" or
    "mtp", or with the "model" of a smaller language model, or of an EAGLE-3 or DFlash drafter."""

    kv_transfer_config: Annotated[KVTransferConfig | None, FromJson] = None
    """Run only prefills or only decodes, beside other servers and behind a router, as JSON:
    {"kv_connector": "NixlConnector", "kv_role": "kv_producer" or "kv_consumer", ...}."""

    enable_sleep_mode: bool = False
    """Keep the weights and the KV cache in memory that `sleep` can release."""

    generation_config: Literal["auto", "none", "vllm"] = "auto"
    """`auto` takes sampling defaults from the model. `none`, or vLLM's `vllm`, does not."""

    override_generation_config: JsonObject = {}
    """Sampling defaults that replace the model's, as JSON, such as {"temperature": 0.6}."""

    seed: int | None = None
    """Makes requests without a seed of their own repeatable, given the same order of arrival."""

    max_logprobs: int = Field(default=20, ge=-1)
    """The most alternatives per token that a request may ask for. -1 is all."""

    @model_validator(mode="after")
    def _check_transfer(self) -> Self:
        if self.kv_transfer_config and not self.enable_prefix_caching:
            raise ValueError(
                "--kv-transfer-config moves pages from one prefix cache to another. Drop "
                "--no-enable-prefix-caching, and give requests a cache_salt to keep them apart."
            )
        return self

    @model_validator(mode="after")
    def _check_offloading(self) -> Self:
        if (self.kv_offloading_size or self.kv_offloading_dir) and not self.enable_prefix_caching:
            raise ValueError(
                "Offloading extends the prefix cache. Drop --no-enable-prefix-caching, or "
                "--kv-offloading-size and --kv-offloading-dir."
            )
        if self.kv_offloading_dir_size != _OFFLOADING_DIR_GIB and not self.kv_offloading_dir:
            raise ValueError("--kv-offloading-dir-size is for a --kv-offloading-dir. Name one.")
        return self

    @property
    def max_images(self) -> int:
        return self.limit_mm_per_prompt.get("image", DEFAULT_MAX_IMAGES)

    @model_validator(mode="after")
    def _check_parallelism(self) -> Self:
        if self.enable_dp_attention and self.pipeline_parallel_size > 1:
            raise ValueError("--enable-dp-attention does not combine with -pp. Drop one of them.")
        if self.enable_sleep_mode and self.kv_transfer_config:
            raise ValueError(
                "--enable-sleep-mode would release pages that --kv-transfer-config lends to other "
                "servers. Drop one of them."
            )
        return self
