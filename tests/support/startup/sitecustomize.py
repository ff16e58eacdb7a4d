"""Python imports this first in every process that a test starts, since conftest.py puts its folder
on PYTHONPATH."""

import gc

import skip_trials

# Importing torch makes millions of objects, and collecting less often saves a fifth of its time.
gc.set_threshold(50_000)
skip_trials.install()
