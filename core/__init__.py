"""Core, an LLM inference and serving engine. Each name is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from core.frontend.adapters import LoRARequest
    from core.frontend.async_llm import AsyncLLM
    from core.frontend.llm import LLM
    from core.frontend.logits_processors import ProcessorRequest
    from core.frontend.outputs import CompletionOutput, Logprob, RequestOutput
    from core.frontend.params import SamplingParams, StructuredOutputsParams
    from core.frontend.pooling.job import PoolingJob
    from core.frontend.pooling.outputs import PoolingOutput, PoolingRequestOutput
    from core.frontend.pooling.params import PoolingParams
    from core.frontend.prompts import TextPrompt, TokensPrompt
    from core.frontend.stats import Stats
    from core.loading.image_processor import ImageProcessor, Tile

__version__ = "0.2.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ImageProcessor",
    "LoRARequest",
    "Logprob",
    "PoolingJob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "ProcessorRequest",
    "RequestOutput",
    "SamplingParams",
    "Stats",
    "StructuredOutputsParams",
    "TextPrompt",
    "Tile",
    "TokensPrompt",
]

_MODULES = {
    "LLM": "llm",
    "AsyncLLM": "async_llm",
    "LoRARequest": "adapters",
    "PoolingJob": "pooling.job",
    "PoolingOutput": "pooling.outputs",
    "PoolingParams": "pooling.params",
    "PoolingRequestOutput": "pooling.outputs",
    "ProcessorRequest": "logits_processors",
    "SamplingParams": "params",
    "Stats": "stats",
    "StructuredOutputsParams": "params",
    "TextPrompt": "prompts",
    "TokensPrompt": "prompts",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'core' has no attribute {name!r}")
    if name in ("ImageProcessor", "Tile"):
        return getattr(import_module("core.loading.image_processor"), name)
    return getattr(import_module(f"core.frontend.{_MODULES.get(name, 'outputs')}"), name)
