"""Dense MLPs, under the names that most checkpoints use."""

from torch import Tensor, nn

from core.layers.linear import ColumnLinear, RowLinear
from core.layers.rowwise import Activation
from core.ops import Swiglu


class GatedMLP(nn.Module):
    """An MLP that computes down_proj(activation(gate_proj(x)) * up_proj(x))."""

    ends_with = "down_proj"

    def __init__(
        self,
        hidden: int,
        width: int,
        activation: str,
        *,
        bias: bool = False,
        swiglu: Swiglu | None = None,
    ) -> None:
        """`swiglu` replaces the activation."""
        super().__init__()
        self.gate_up_proj = ColumnLinear(hidden, {"gate_proj": width, "up_proj": width}, bias=bias)
        self.down_proj = RowLinear(width, hidden, bias=bias)
        self.act = Activation(activation, width, gated=True, feeds=self.down_proj, swiglu=swiglu)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act(self.gate_up_proj(x)))

    def partial(self, x: Tensor) -> Tensor:
        """Return this rank's part of the result, for a caller that sums over ranks itself."""
        return self.down_proj.partial(self.act(self.gate_up_proj(x)))


class MLP(nn.Module):
    """An MLP with no gate, which computes down_proj(activation(up_proj(x)))."""

    ends_with = "down_proj"

    def __init__(self, hidden: int, width: int, activation: str, *, bias: bool = False) -> None:
        super().__init__()
        self.up_proj = ColumnLinear(hidden, width, bias=bias)
        self.down_proj = RowLinear(width, hidden, bias=bias)
        self.act = Activation(activation, width, feeds=self.down_proj)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act(self.up_proj(x)))

    def partial(self, x: Tensor) -> Tensor:
        """Return this rank's part of the result, for a caller that sums over ranks itself."""
        return self.down_proj.partial(self.act(self.up_proj(x)))
