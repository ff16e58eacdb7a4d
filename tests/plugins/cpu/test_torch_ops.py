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
    "x.index_select(0, rows)",
    "ids.index_select(0, rows)",
    "ids[2].index_select(0, rows)",
]
THROUGH_TORCH = [
    "x.add(y, alpha=3)",
    "x + ids[0, 0]",
    "x[:, ::2] * 3",
    "x.T * 3",
    "x.double() + y",
    "x[None, None] + y",
    "x.index_select(0, order[-3:])",
    "x[:, :9].index_select(0, rows)",
    "x[0][ids[:, 0]]",
    "x[:, order]",
    "torch.cat([x, y])",
]


@pytest.mark.parametrize("expression", [*NATIVE, *THROUGH_TORCH])
def test_a_replay_has_the_bits_of_torch(expression):
    torch.manual_seed(0)
    x, y, ids = torch.randn(5, 71), torch.randn(5, 71), torch.randint(71, (5, 4)).int()
    names = {"torch": torch, "x": x, "y": y, "ids": ids, "order": torch.arange(70).flip(0)}
    names["rows"] = rows = torch.tensor([3, 0, 3], dtype=torch.int32)
    result, replay = CallListCapturer().capture(lambda: eval(expression, names))
    x.normal_(), y.normal_(), ids.random_(-71, 71), rows.random_(4)
    replay()
    assert torch.equal(result, eval(expression, names))
    kinds = [type(call).__name__ for call in replay.calls]
    assert (kinds == ["Program"]) == (expression in NATIVE)


@pytest.mark.parametrize(
    ("statement", "native"),
    [
        ("table[rows, columns] = values", True),
        ("table[rows[:1], columns[:1]] = values[:1]", True),
        ("table[rows, columns] = values[:1]", False),
        ("table[rows, columns.long()] = values", False),
        ("table[:, 1:][rows, columns] = values", False),
        ("table[:3, columns] = values", False),
        ("table.index_put_((rows, columns), values, accumulate=True)", False),
    ],
)
def test_a_replayed_write_changes_what_torch_would(statement, native):
    rows, columns, values = torch.tensor([[0, 1, 2], [3, 1, 0], [7, 8, 9]], dtype=torch.int32)
    names = {"rows": rows, "columns": columns, "values": values}
    table = torch.zeros(4, 6, dtype=torch.int32)
    _, replay = CallListCapturer().capture(lambda: exec(statement, names | {"table": table}))
    assert table.count_nonzero()
    rows.copy_(torch.tensor([3, -2, 0])), columns.copy_(torch.tensor([-1, 2, 4])), values.mul_(5)
    exec(statement, names | {"table": (expected := table.clone())})
    replay()
    assert torch.equal(table, expected)
    assert ([type(call).__name__ for call in replay.calls] == ["Program"]) == native


def test_every_build_gives_the_same_bits(isa):
    torch.manual_seed(0)
    x, y, ids = torch.randn(3, 2, 71), torch.randn(2, 1), torch.randint(-71, 71, (9,))
    for function, args in [
        (aten.add.Tensor, (x, y)),
        (aten.mul.Tensor, (y, x)),
        (aten.index.Tensor, (x[0, 0], [ids])),
        (aten.index_select.default, (x, 0, (ids % 3).int())),
    ]:
        assert torch.equal(run_natively(function, args, {}), function(*args))


def test_an_index_that_leaves_its_range_in_a_replay_gives_nan():
    x, ids = torch.arange(4.0), torch.tensor([0, 1, 2])
    result, replay = CallListCapturer().capture(lambda: x[ids])
    ids.copy_(torch.tensor([4, 3, -5]))
    replay()
    assert result.isnan().tolist() == [True, False, True]


def test_a_replay_touches_nothing_outside_its_tensors():
    memory, x = torch.zeros(6, 2, dtype=torch.int32), torch.ones(2, 3)
    rows, columns, values = torch.tensor([[0, 1], [0, 1], [7, 8]], dtype=torch.int32)

    def step():
        memory[2:4][rows, columns] = values
        return x.index_select(0, rows)

    result, replay = CallListCapturer().capture(step)
    memory.zero_(), rows.copy_(torch.tensor([2, -3]))
    replay()
    assert not memory.any()
    assert result.isnan().all()
