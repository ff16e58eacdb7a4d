from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct, structs

from core.parallel import Group
from core.platforms import Platform
from core.weights import Packing, Quantized, Weight
from core.weights.noise import fill_normal, random_weight
from core.weights.scaling import quantize_activations

Repack = Callable[[Weight], Weight]


class Spec(Struct, frozen=True):
    """What is fixed about an op's use. Dtypes go by their names in torch."""

    dtype: str
    """Of the activations."""

    @property
    def tolerance(self) -> float:
        """If rounding within the op calls for more than the op's own."""
        return 0

    def __str__(self) -> str:
        fields = structs.asdict(self).items()
        shown = {k: f"{v:.4g}" if isinstance(v, float) else v for k, v in fields if v}
        return " ".join(k if v is True else f"{k}={v}" for k, v in shown.items())


class Samples:
    """Seeded inputs for a trial. Two instances give the same values in the same order."""

    def __init__(self, spec: Spec, platform: Platform, repack: Repack | None = None) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.platform, self.device = platform, platform.device
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._repack = repack

    def normal(self, *shape: int, std: float = 1, dtype: str | None = None) -> torch.Tensor:
        kind = getattr(torch, dtype) if dtype else self._dtype
        return fill_normal(torch.empty(shape, dtype=kind, device=self.device), std, self.generator)

    def integers(self, below: int, *shape: int) -> torch.Tensor:
        return torch.randint(below, shape, generator=self.generator).to(self.device, torch.int32)

    def tensor(self, values: Sequence[Any], dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def weight(self, packing: Packing, outputs: int, inputs: int, stack: int = 1) -> Weight:
        """A random matrix, in the layout of the kernel on trial."""
        weight = random_weight(packing, outputs, inputs, inputs**-0.5, self.generator, stack)
        weight = weight.to(self.device)
        return self._repack(weight) if self._repack else weight

    def input(self, tokens: int, width: int, packing: Packing) -> torch.Tensor | Quantized:
        """Activations as a weight of that packing takes them."""
        x = self.normal(tokens, width)
        return quantize_activations(x, packing.activations, 0.01) if packing.activations else x

    def group(self) -> Group:
        """This process alone, over the platform's collectives."""
        store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        return Group(backend=self.platform.connect(store, Group(), "127.0.0.1", 60))


Trial = Callable[[Any, Any, Samples], Iterator[Any]]


@dataclass(frozen=True)
class Op:
    name: str
    reference: Callable[..., Any]
    spec: type[Spec]
    trial: Trial
    """Given an implementation, a spec and samples, calls it and yields the tensors to compare."""
    path: str
    """Where another process can import this op."""
    tolerance: float = 1e-5
    """In fp32, as a share of the largest expected value. Narrower results get their own due."""
    outliers: float = 0
    """For an op that rounds coarsely: the share of values that may miss. Each of the others is then
    held to the tolerance by its own size."""
    heavy: bool = False
    """A step's time goes here, so serving it from the reference is a failure."""
    fusion: bool = False
    """If no kernel serves it, a layer runs smaller ops in its place."""
    stateful: bool = False
    """Implementations are classes, built once for each spec and then called."""
    capturable: bool = True
    """False if the reference reads tensors on the host."""

    def __call__(self, *args: Any) -> Any:
        return self.reference(*args)

    def __repr__(self) -> str:
        return f"Op({self.name})"


def op(spec: type[Spec], trial: Trial, **options: Any) -> Callable[[Callable[..., Any]], Op]:
    """Make a module-level function an op. The options are the fields of `Op`."""

    def define(reference: Callable[..., Any]) -> Op:
        path = f"{reference.__module__}:{reference.__name__}"
        return Op(reference.__name__, reference, spec, trial, path, **options)

    return define


class Site:
    """An op at one spec. Layers call `run`, which is bound to a kernel before weights load."""

    implementation: Any
    run: Callable[..., Any]
    repack: Repack | None

    def __init__(self, op: Op, spec: Spec) -> None:
        self.op = op
        self.spec = spec
        self.fused = False
        """Whether this is a fusion that a kernel serves."""
        self.layout: str | None = None
        """Equal for sites whose kernels read a weight in the same layout."""
        self.unless: set[Site | None] = set()
        """For each use, the fusion that would make it needless."""

    @property
    def name(self) -> str:
        return f"{self.op.name} [{self.spec}]"

    @property
    def needed(self) -> bool:
        return not all(fusion and fusion.fused for fusion in self.unless)

    def place(self, weight: Weight, device: torch.device) -> Weight:
        """Move a weight to the device, in the layout that this site's kernel reads."""
        weight = weight.to(device)
        return self.repack(weight) if self.repack else weight
