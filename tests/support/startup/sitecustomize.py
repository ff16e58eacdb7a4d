"""Python imports this first in every process that a test starts, since conftest.py puts its folder
on PYTHONPATH."""

import skip_trials

skip_trials.install()
