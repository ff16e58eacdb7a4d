"""Finds a loaded model's tensors, wherever its layers keep them.

Layers hold tensors in plain attributes, lists and `Weight`s, so `state_dict` sees few of them.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from core.attention import Cache
from core.layers import Context
from core.layers.lora import LoraLayer
from core.ops import Site
from core.parallel import Group
from core.platforms import Platform
from core.weights import Checkpoint, Part, Weight
from core.weights.matrix import Matrix

_NOT_MODEL_STATE = (
    *(Tensor, type, ModuleType, FunctionType),
    *(Cache, Checkpoint, Context, Group, LoraLayer, Matrix, Part, Platform, Site),
)
_REGISTRIES = ("_modules", "_parameters", "_buffers")
# A norm refers to the layer before it, to fuse that layer's all-reduce. EAGLE-3 and DFlash clear
# the reference in the served model only. That layer's tensors are found under its own name.
_LINKS = ("_summands",)


def _children(value: object) -> Mapping[Any, object]:
    if isinstance(value, _NOT_MODEL_STATE):
        return {}
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, partial):
        return dict(enumerate(value.args)) | value.keywords
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, nn.Module):  # under the names by which its code knows them
        registered = {name: each for key in _REGISTRIES for name, each in attributes[key].items()}
        skipped = _REGISTRIES + _LINKS
        return registered | {k: each for k, each in attributes.items() if k not in skipped}
    return attributes


def own_weights(module: nn.Module) -> Iterator[Tensor]:
    """Yield the tensors of the `Weight`s that a module holds, without those of other modules."""
    stack, seen = list(_children(module).values()), {}
    while stack:
        value = stack.pop()
        if isinstance(value, Weight):
            yield from value.tensors().values()
        elif not isinstance(value, nn.Module) and id(value) not in seen:
            seen[id(value)] = value
            stack += _children(value).values()


def all_weights(model: nn.Module) -> list[Tensor]:
    """Return the tensors of all of a model's `Weight`s, each once."""
    return list({id(each): each for m in model.modules() for each in own_weights(m)}.values())


def corresponding(new: nn.Module, served: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """Yield each tensor and float of `new`, with its path and what `served` has at that path."""
    stack: list[tuple[str, Any, Any]] = [("", new, served)]
    seen = {}
    while stack:
        path, value, other = stack.pop()
        if value is other or (id(value), id(other)) in seen:
            continue
        seen[id(value), id(other)] = value, other  # held, so that their ids are not reused
        if isinstance(value, Tensor | float):
            yield path, value, other
            continue
        others = _children(other)
        children = [
            (f"{path}.{k}".lstrip("."), v, others.get(k)) for k, v in _children(value).items()
        ]
        stack += reversed(children)
