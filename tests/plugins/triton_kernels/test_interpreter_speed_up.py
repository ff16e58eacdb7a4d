"""The faster interpreter against Triton's own. The patch is for good, so this is also a script."""

import subprocess
import sys

import torch
import triton
import triton.language as tl

SIZE, RESULTS = 64, 9


@triton.jit
def kernel(out, x_at, y_at, n, SIZE: tl.constexpr):
    """Several operations come in pairs whose operands differ only in type, sign or identity."""
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    x, y = tl.load(x_at + at, mask=at < n, other=1.0), tl.load(y_at + at)
    out, total = out + at, tl.num_programs(0) * SIZE
    tl.store(out, x * x)
    tl.store(out + total, x * y)
    tl.store(out + 2 * total, tl.where(x > y, 0.0, -0.0))
    tl.store(out + 3 * total, tl.where(x > y, -0.0, 0.0))
    tl.store(out + 4 * total, (at + 2**24 + 1) - 2**24 + ((at + 2**24 + 1.0) - 2**24))
    tl.store(out + 5 * total, x.to(tl.bfloat16).to(tl.float32))
    rounded = (y.to(tl.int32, bitcast=True) & -(1 << 20)).to(tl.float32, bitcast=True)
    tl.store(out + 6 * total, rounded.to(tl.float8e4nv).to(tl.float32))
    tl.store(out + 7 * total, y.to(tl.float8e4b8).to(tl.float32))
    outer = x[:, None] * y[None, :]
    for k in range(3):
        outer = tl.maximum(outer, tl.dot(outer, tl.trans(outer)) / (k + 99))
    tl.store(out + 8 * total, tl.sum(outer, 1))


def bits(seed):
    x, y = torch.randn(2, 3 * SIZE, generator=torch.Generator().manual_seed(seed))
    x[:3], y[:3] = torch.tensor([[1e-40, -0.0, 0.0], [2**-8, -(2**-9), 0.0]])
    out = torch.zeros(RESULTS, 3 * SIZE)
    kernel[3,](out, x, y, 3 * SIZE - seed, SIZE)
    assert out.view(torch.int32).any(1).all()
    return out.view(torch.int32).tolist()


def test_recorded_and_replayed_operations_give_the_same_bits():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    from core_triton.runtime.interpreter import speed_up_interpreter

    expected = [bits(2), bits(3)]
    speed_up_interpreter()
    assert [bits(2), bits(3)] == expected
