"""Takes our own CPU and Triton kernels on trust, in tests that are not about trials.

Core has no switch for this, so it is patched in from outside. Kernels that a test installs are
always tried, and so is every kernel once a test sets a CORE_CACHE_DIR of its own.
"""

import os
import sys
from importlib.machinery import PathFinder

VARIABLE = "TESTS_SKIP_TRIALS_IN"
"""Trials are skipped while this variable equals CORE_CACHE_DIR."""

TRUSTED = ("core_cpu.", "core_triton.")


def _patch(module):
    judge = module.TrialRunner.judge

    def judge_unless_trusted(self, kernel, *args, **kwargs):
        skipping = os.environ.get(VARIABLE, "unset") == os.environ.get("CORE_CACHE_DIR")
        if skipping and kernel.load.startswith(TRUSTED):
            return module.Verdict()
        return judge(self, kernel, *args, **kwargs)

    module.TrialRunner.judge = judge_unless_trusted


class _PatchOnImport:
    """An import hook. Importing the module here would bring torch into every process."""

    def find_spec(self, name, path, target=None):
        if name != "core.kernels.trials":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            _patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


def install():
    if module := sys.modules.get("core.kernels.trials"):
        _patch(module)
    else:
        sys.meta_path.insert(0, _PatchOnImport())
