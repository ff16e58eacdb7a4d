"""The torch operations that a capture records as native kernels replay with torch's own bits."""

import pytest
import torch

from core_cpu.capture import CallListCapturer
from core_cpu.torch_ops import aten, run_natively

NATIVE = [
    "x + y",
    "x * y[0]",
    "x * y[:, 3:4] + 0.1",
    "x[:, 5:30] * 2**-0.5",
    "y[0, 0] * x[0, 0]",
    "x[:, :70].unflatten(1, (7, 10)) + y[0, :7, None]",
    "x[0][ids] * y[0][ids]",
    "x[:, 1:].index_select(1, order)",
    "torch.cat([x, y[:, :9] * 2], dim=-1)",
]
THROUGH_TORCH = [
    "x.add(y, alpha=3)",
    "x + ids[0, 0]",
    "x[:, ::2] * 3",
    "x.T * 3",
    "x.double() + y",
    "x[None, None] + y",
    "x.index_select(0, order[-3:])",
    "x[0][ids[:, 0]]",
    "x[:, order]",
    "torch.cat([x, y])",
]


@pytest.mark.parametrize("expression", [*NATIVE, *THROUGH_TORCH])
def test_a_replay_has_the_bits_of_torch(expression):
    torch.manual_seed(0)
    x, y, ids = torch.randn(5, 71), torch.randn(5, 71), torch.randint(71, (5, 4)).int()
    names = {"torch": torch, "x": x, "y": y, "ids": ids, "order": torch.arange(70).flip(0)}
    result, replay = CallListCapturer().capture(lambda: eval(expression, names))
    x.normal_(), y.normal_(), ids.random_(-71, 71)
    replay()
    assert torch.equal(result, eval(expression, names))
    kinds = [type(call).__name__ for call in replay.calls]
    assert (kinds == ["Program"]) == (expression in NATIVE)


def test_every_build_gives_the_same_bits(isa):
    torch.manual_seed(0)
    x, y, ids = torch.randn(3, 2, 71), torch.randn(2, 1), torch.randint(-71, 71, (9,))
    for function, args in [
        (aten.add.Tensor, (x, y)),
        (aten.mul.Tensor, (y, x)),
        (aten.index.Tensor, (x[0, 0], [ids])),
    ]:
        assert torch.equal(run_natively(function, args, {}), function(*args))


def test_an_index_that_leaves_its_range_in_a_replay_gives_nan():
    x, ids = torch.arange(4.0), torch.tensor([0, 1, 2])
    result, replay = CallListCapturer().capture(lambda: x[ids])
    ids.copy_(torch.tensor([4, 3, -5]))
    replay()
    assert result.isnan().tolist() == [True, False, True]
