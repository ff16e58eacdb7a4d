"""Watches what the emulated GPU really launches."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

from core_triton import device


@contextmanager
def launches(run=True):
    """Yields a list of the launches that are made within it, which need not `run`."""
    real, seen = device.current, []

    def launch(kernel, grid, arguments, constants):
        seen.append(SimpleNamespace(name=kernel.__name__, grid=grid, constants=constants))
        if run:
            real.launch(kernel, grid, arguments, constants)

    device.current = replace(real, launch=launch)
    try:
        yield seen
    finally:
        device.current = real
