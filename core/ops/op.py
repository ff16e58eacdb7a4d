"""What an op is: its spec, its reference, the inputs of its trial, and its sites."""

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
    """The base of the specs, which hold what is fixed about one use of an op, such as its widths.
    Dtypes are given by their names in torch."""

    dtype: str
    """The dtype of the activations."""

    @property
    def tolerance(self) -> float:
        """A tolerance above the op's own, for a spec whose intermediate rounding needs one."""
        return 0

    def __str__(self) -> str:
        words = []
        for field in structs.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.default is True:
                words += [] if value else [f"not-{name}"]
            elif value is True:
                words.append(name)
            elif value:
                words.append(
                    f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
                )
        return " ".join(words)


class Samples:
    """A source of seeded inputs for a trial. Two instances give the same values in order."""

    def __init__(
        self,
        spec: Spec,
        platform: Platform,
        repack: Repack | None = None,
        sizes: Sequence[int] = (),
        group: Group | None = None,
    ) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.platform, self.device = platform, platform.device
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._repack = repack
        self.sizes = tuple(sizes)
        """The `trial_sizes` of the kernel on trial."""
        self._all_ranks, self._groups = group, list[Group]()

    def token_counts(self, *usual: int) -> list[int]:
        """Return the op's `usual` token counts, followed by those that the kernel asks for."""
        return [*usual, *(size for size in self.sizes if size not in usual)]

    def normal(self, *shape: int, std: float = 1, dtype: str | None = None) -> torch.Tensor:
        kind = getattr(torch, dtype) if dtype else self._dtype
        return fill_normal(torch.empty(shape, dtype=kind, device=self.device), std, self.generator)

    def integers(self, below: int, *shape: int) -> torch.Tensor:
        return torch.randint(below, shape, generator=self.generator).to(self.device, torch.int32)

    def tensor(self, values: Sequence[Any], dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def weight(self, packing: Packing, outputs: int, inputs: int, stack: int = 1) -> Weight:
        """Return a random matrix, in the layout of the kernel on trial."""
        weight = random_weight(packing, outputs, inputs, inputs**-0.5, self.generator, stack)
        weight = weight.to(self.device)
        return self._repack(weight) if self._repack else weight

    def input(self, tokens: int, width: int, packing: Packing) -> torch.Tensor | Quantized:
        """Return random activations, quantised if a weight of that packing takes them so."""
        x = self.normal(tokens, width)
        return quantize_activations(x, packing.activations, 0.01) if packing.activations else x

    def group(self) -> Group:
        """Return the ranks of the trial, over the platform's collectives. Unless the op is one of
        `all_ranks`, that is this process alone."""
        if self._all_ranks:
            return self._all_ranks
        store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        group = Group(backend=self.platform.connect(store, Group(), "127.0.0.1", 60), store=store)
        self._groups.append(group)  # a device may still be working after a collective returns
        return group


Trial = Callable[[Any, Any, Samples], Iterator[Any]]


@dataclass(frozen=True)
class Op:
    """An operation that kernels can implement, defined by a reference in plain PyTorch."""

    name: str
    reference: Callable[..., Any]
    spec: type[Spec]
    trial: Trial
    """Given an implementation, a spec and samples, calls it and yields the tensors to compare."""
    path: str
    """Where another process can import this op."""
    tolerance: float = 1e-5
    """The allowed error, as a fraction of the largest expected value. A result in a 16-bit dtype
    is allowed at least twice that dtype's epsilon."""
    outliers: float = 0
    """For an op that quantises: the fraction of values that may exceed the tolerance, which is
    then relative to each value."""
    heavy: bool = False
    """Whether it takes much of a step's time. --strict-kernels refuses its reference."""
    fusion: bool = False
    """If no kernel serves it, a layer runs smaller ops in its place."""
    stateful: bool = False
    """Implementations are classes, built once for each spec and then called."""
    capturable: bool = True
    """False if the reference reads tensors on the host."""
    all_ranks: bool = False
    """Whether its trial runs on all the tensor-parallel ranks together, at start-up."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.reference(*args, **options)

    def __repr__(self) -> str:
        return f"Op({self.name})"


def op(spec: type[Spec], trial: Trial, **options: Any) -> Callable[[Callable[..., Any]], Op]:
    """Make a module-level function an op. The options are the fields of `Op`."""

    def define(reference: Callable[..., Any]) -> Op:
        path = f"{reference.__module__}:{reference.__name__}"
        return Op(reference.__name__, reference, spec, trial, path, **options)

    return define


class Site:
    """An op together with one spec, shared by the layers that use it so. Layers call `run`, which
    is bound to a kernel before weights load."""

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
        """For each use of this site, the fusion that would replace it, if any."""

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
