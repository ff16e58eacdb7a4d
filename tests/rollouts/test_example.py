"""The training loop in examples/, on the real model."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples/rl/train.py"


@pytest.mark.full
def test_the_engine_follows_the_trainer_through_three_steps():
    table = subprocess.check_output([sys.executable, SCRIPT, "--steps", "3"], text=True)
    print(table)
    rows = [[*map(float, line.split())] for line in table.splitlines()[1:]]
    assert [row[0] for row in rows] == [1, 2, 3, 4]
    assert max(row[3] for row in rows) < 0.002
    assert min(row[4] for row in rows[:-1]) > 0.05  # so a lost update would have shown
