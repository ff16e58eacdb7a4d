"""transformers' model with its matrices, experts and attention taken out, to be supplied later."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from core_models_common.fallback import llama4
from core_models_common.fallback.checks import FallbackError, check_modules
from core_models_common.fallback.experts import ExpertsPlaceholder

IMPLEMENTATION = "core"

Attend = Callable[..., Tensor]
"""Called as an attention function of transformers is. Returns [tokens, 1, heads, width]."""


def attention_function(module: Any, *inputs: Any, **options: Any) -> tuple[Tensor, None]:
    """Reaches Core through the module, since not every model passes keyword arguments down."""
    return module.core_attend(module, *inputs, **options), None


AttentionInterface.register(IMPLEMENTATION, attention_function)


class MatrixPlaceholder:
    """A stand-in for a module's `weight`. Multiplying by it, or looking up its rows, calls `run`.

    Replacing only the weight lets a subclass of `nn.Linear` or `nn.Embedding` keep its `forward`.
    """

    run: Callable[[Tensor], Tensor]

    def __init__(self, name: str, module: Any) -> None:
        self.name, self.original = name, module.weight
        self.lookup, self.transposed = isinstance(module, nn.Embedding), isinstance(module, Conv1D)
        self.shape, self.dtype = module.weight.shape, module.weight.dtype
        self.device = torch.device("cpu")

    @property
    def outputs(self) -> int:
        return self.shape[self.lookup or self.transposed]

    @property
    def T(self) -> "_Transpose":
        return _Transpose(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is functional.embedding and args[1].lookup and not options.get("max_norm"):
            return args[1].run(args[0])
        if func is functional.linear and not (args[1].lookup or args[1].transposed):
            x, weight = args[:2]
            bias = args[2] if len(args) > 2 else options.get("bias")
        elif func is torch.addmm and args[2].transposed and not options:
            bias, x, weight = args
        else:
            raise FallbackError(f"it reads one of its matrices with {func.__name__}")
        return weight.run(x) if bias is None else weight.run(x) + bias


@dataclass
class _Transpose:
    """The value of `placeholder.T`, which supports `x @ weight.T`."""

    weight: Any

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


def _decoder(model: Any) -> Any:
    """The innermost model that holds the embedding: all but the head."""
    embedding = model.get_input_embeddings()
    inner = [m for m in model.modules() if isinstance(m, PreTrainedModel) and m is not model]
    if not (holders := [each for each in inner if embedding in each.modules()]):
        raise FallbackError("its decoder cannot be told from its head")
    return holders[-1]


@dataclass
class SmallTensor:
    """A tensor that stays in transformers' model, such as a norm's, with all of its names."""

    like: Tensor
    names: list[str] = field(default_factory=list)


class Skeleton:
    """A transformers model that holds placeholders instead of its matrices and experts."""

    def __init__(self, kind: Any, config: Any, dtype: torch.dtype) -> None:
        with torch.device("meta"):
            self.model = kind._from_config(
                config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
            ).eval()
        self._body = _decoder(self.model)
        self.body_name = next(n for n, m in self.model.named_modules() if m is self._body)
        if config.get_text_config() is not config:
            self._drop_towers()
        check_modules(self.model)
        self.keys = self.model.state_dict()
        self._compute_buffers()
        self.experts: list[ExpertsPlaceholder] = []
        self.matrices: list[MatrixPlaceholder] = []
        self._replace_weights()
        self.small_tensors = self._find_small_tensors()
        self._query_scales: dict[nn.Module, Callable[[Tensor], Tensor]] = {}

    def set(self, name: str, value: Tensor) -> None:
        path, _, key = name.rpartition(".")
        module = self.model.get_submodule(path)
        is_parameter = isinstance(getattr(module, key), nn.Parameter)
        setattr(module, key, nn.Parameter(value, requires_grad=False) if is_parameter else value)

    def split(self, implementation: str = IMPLEMENTATION) -> None:
        """Split the forward pass into `hidden` and `logits`, with that attention interface."""
        for module in self.model.modules():
            module.core_attend = self._call_attention
            if scale := llama4.take_query_scale(module):
                self._query_scales[module] = scale
            if hasattr(getattr(module, "config", None), "_attn_implementation"):
                module.config._attn_implementation = implementation
        self._body.forward = self._skip_decoder

    def hidden(self, ids: Tensor, positions: Tensor, attend: Attend, **more: Any) -> Tensor:
        inputs = {"input_ids": ids.long()[:, None], "position_ids": positions.long()[:, None]}
        self._attend, self._positions, forward = attend, positions, type(self._body).forward
        output = forward(self._body, **inputs, use_cache=False, return_dict=True, **more)
        self._output = type(output)
        return output.last_hidden_state[:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the model's own `forward` without its decoder, since it may scale or cap logits."""
        return self.model(inputs_embeds=hidden[:, None], return_dict=True).logits[:, 0]

    def _call_attention(self, module: nn.Module, q: Tensor, *inputs: Any, **options: Any) -> Tensor:
        if scale := self._query_scales.get(module):
            q = (q * scale(self._positions)[:, None, None, None]).to(q.dtype)
        return self._attend(module, q, *inputs, **options)

    def _skip_decoder(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return self._output(last_hidden_state=inputs_embeds)

    def _compute_buffers(self) -> None:
        """As transformers does after it has built a model on the meta device."""
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            self.set(name, torch.zeros(buffer.shape, dtype=buffer.dtype))
        for parameter in self.model.parameters():
            parameter._is_hf_initialized = True
        for module in self.model.modules():
            module._is_hf_initialized = False
        self.model.initialize_weights()

    def _drop_towers(self) -> None:
        """Of a wrapper, keep only the decoder, the head and the modules that contain them."""
        kept = (self._body, self.model.get_output_embeddings())

        def prune(parent: nn.Module) -> None:
            for name, child in list(parent.named_children()):
                if not any(module in kept for module in child.modules()):
                    delattr(parent, name)
                elif child not in kept:
                    prune(child)
            for name, _ in list(parent.named_parameters(recurse=False)):
                delattr(parent, name)

        prune(self.model)

    def _replace_weights(self) -> None:
        modules = dict(self.model.named_modules())
        for name, module in modules.items():
            if hasattr(module, "_apply_gate") and hasattr(module, "is_transposed"):
                self.experts.append(ExpertsPlaceholder.of(name, module))
                module.forward = self.experts[-1]
            elif experts := llama4.adapt_mixture(name, module):
                self.experts.append(experts)
        routers = set()
        for experts in self.experts:
            for key, _ in list(modules[experts.name].named_parameters()):
                delattr(modules[experts.name], key)
            # Routers stay in full precision, and often read their weights directly.
            siblings = modules[experts.name.rpartition(".")[0]].modules()
            routers |= {m for m in siblings if getattr(m, "out_features", 0) in (1, experts.count)}
        for name, module in modules.items():
            if isinstance(module, nn.Linear | nn.Embedding | Conv1D) and module not in routers:
                self.matrices.append(placeholder := MatrixPlaceholder(name, module))
                del module.weight
                module.weight = placeholder

    def _find_small_tensors(self) -> list[SmallTensor]:
        found: dict[int, SmallTensor] = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if tensor.squeeze().dim() > 2:
                raise FallbackError(
                    f"{name} is a stack of matrices outside transformers' experts interface"
                )
            found.setdefault(id(tensor), SmallTensor(tensor)).names.append(name)
        return list(found.values())
