"""transformers' model with its matrices, experts and attention taken out, to be supplied later."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from core_models_common.fallback.admission import UnfitError, admit_modules

IMPLEMENTATION = "core"

Attend = Callable[..., Tensor]
"""Called as an attention function of transformers is. Returns [tokens, 1, heads, width]."""


def attention_function(module: Any, *inputs: Any, **options: Any) -> tuple[Tensor, None]:
    """Finds the step by way of the module, since not every model hands keyword arguments down."""
    return module.core_attend(module, *inputs, **options), None


AttentionInterface.register(IMPLEMENTATION, attention_function)


class Placeholder:
    """Stands where a module's `weight` was. Multiplying by it, or looking rows up in it, calls
    `run`; so a subclass of `nn.Linear` or `nn.Embedding` keeps its own `forward`."""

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
            raise UnfitError(f"it reads one of its matrices with {func.__name__}")
        return weight.run(x) if bias is None else weight.run(x) + bias


@dataclass
class _Transpose:
    weight: Any

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


class ExpertsPlaceholder:
    """Takes the place of a module that follows transformers' experts interface."""

    run: Callable[[Tensor, Tensor, Tensor], Tensor]

    def __init__(self, name: str, module: Any) -> None:
        own = {key for key, _ in module.named_parameters()}
        if own != {"gate_up_proj", "down_proj"}:
            raise UnfitError(f"its experts hold {', '.join(sorted(own))}, unlike Core's gated MLPs")
        if module.is_transposed or not getattr(module, "is_concatenated", True):
            raise UnfitError("its experts' matrices are transposed or interleaved")
        self.name, self.activation = name, _activation(module)
        self.count, self.hidden, self.width = module.down_proj.shape

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.run(hidden_states, top_k_index, top_k_weights)


def _activation(experts: Any) -> str:
    """Found by trying it, since a model may clamp or scale what its config names."""
    gate = torch.logspace(-2, 4, 64)
    gate, up = torch.cat([gate, -gate]), torch.cat([gate.flip(0), -gate])
    found = experts._apply_gate(torch.cat([gate, up])[None])[0]
    for name in ("silu", "gelu", "gelu_pytorch_tanh", "relu"):
        if torch.allclose(found, ACT2FN[name](gate) * up, rtol=1e-5, atol=1e-5):
            return name
    raise UnfitError("its experts have an activation that Core's lack")


def _decoder(model: Any) -> Any:
    """The innermost model that holds the embedding: all but the head."""
    embedding = model.get_input_embeddings()
    inner = [m for m in model.modules() if isinstance(m, PreTrainedModel) and m is not model]
    if not (holders := [each for each in inner if embedding in each.modules()]):
        raise UnfitError("its decoder cannot be told from its head")
    return holders[-1]


@dataclass
class Plain:
    """A small tensor that transformers' code reads for itself, under each name that it has."""

    like: Tensor
    names: list[str] = field(default_factory=list)


class Hollow:
    def __init__(self, kind: Any, config: Any, dtype: torch.dtype) -> None:
        with torch.device("meta"):
            self.model = kind._from_config(
                config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
            ).eval()
        admit_modules(self.model)
        self.keys = self.model.state_dict()
        self._compute_buffers()
        self.experts: list[ExpertsPlaceholder] = []
        self.matrices: list[Placeholder] = []
        self._take_out()
        self.plain = self._remaining()
        self._body = _decoder(self.model)

    def set(self, name: str, value: Tensor) -> None:
        path, _, key = name.rpartition(".")
        module = self.model.get_submodule(path)
        is_parameter = isinstance(getattr(module, key), nn.Parameter)
        setattr(module, key, nn.Parameter(value, requires_grad=False) if is_parameter else value)

    def split(self, implementation: str = IMPLEMENTATION) -> None:
        """From now on it runs in two halves, `hidden` and `logits`, and attends as named."""
        for module in self.model.modules():
            module.core_attend = lambda *inputs, **options: self._attend(*inputs, **options)
            if hasattr(getattr(module, "config", None), "_attn_implementation"):
                module.config._attn_implementation = implementation
        self._body.forward = self._relay

    def hidden(self, ids: Tensor, positions: Tensor, attend: Attend, **more: Any) -> Tensor:
        inputs = {"input_ids": ids.long()[:, None], "position_ids": positions.long()[:, None]}
        self._attend, forward = attend, type(self._body).forward
        output = forward(self._body, **inputs, use_cache=False, return_dict=True, **more)
        self._output = type(output)
        return output.last_hidden_state[:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Through the model's own `forward`, which may scale or cap them."""
        return self.model(inputs_embeds=hidden[:, None], return_dict=True).logits[:, 0]

    def _relay(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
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

    def _take_out(self) -> None:
        modules, routers = dict(self.model.named_modules()), set()
        for name, module in modules.items():
            if hasattr(module, "_apply_gate") and hasattr(module, "is_transposed"):
                self.experts.append(experts := ExpertsPlaceholder(name, module))
                del module.gate_up_proj, module.down_proj
                module.forward = experts
                # Routers stay in full precision, and often read their weights directly.
                near = modules[name.rpartition(".")[0]].modules()
                routers |= {m for m in near if getattr(m, "out_features", 0) in (1, experts.count)}
        for name, module in modules.items():
            if isinstance(module, nn.Linear | nn.Embedding | Conv1D) and module not in routers:
                self.matrices.append(placeholder := Placeholder(name, module))
                del module.weight
                module.weight = placeholder

    def _remaining(self) -> list[Plain]:
        found: dict[int, Plain] = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if tensor.squeeze().dim() > 2:
                raise UnfitError(
                    f"{name} is a stack of matrices outside transformers' experts interface"
                )
            found.setdefault(id(tensor), Plain(tensor)).names.append(name)
        return list(found.values())
