"""Notices what a ready engine must not do: compile, capture a graph or wait for the GPU."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from core.platforms import CaptureError, Tracer
from core_triton.runtime.graphs import GraphCapturer
from core_triton.runtime.stream import GpuStream


@contextmanager
def watch(emulated: bool) -> Iterator[list[str]]:
    """Lists the stalls of every thread in this process. The list is complete on leaving."""
    found: list[str] = []
    waits = _emulated_waits if emulated else _device_waits
    with _compilations(found), _captures(found), waits(found):
        yield found


@contextmanager
def _compilations(found: list[str]) -> Iterator[None]:
    """Triton calls this hook for a variant that is new to the process, even one cached on disk."""
    from triton import knobs

    def note(**details: Any) -> None:
        found.append(f"compiled {details['repr']}")

    before, knobs.runtime.jit_post_compile_hook = knobs.runtime.jit_post_compile_hook, note
    try:
        yield
    finally:
        knobs.runtime.jit_post_compile_hook = before


@contextmanager
def _captures(found: list[str]) -> Iterator[None]:
    capture = GraphCapturer.capture

    def noting(*args: Any, **kwargs: Any) -> Any:
        found.append("captured a graph")
        return capture(*args, **kwargs)

    with patch.object(GraphCapturer, "capture", noting):
        yield


@contextmanager
def _device_waits(found: list[str]) -> Iterator[None]:
    """torch warns of each blocking copy and stream synchronisation. It does not count waiting for
    an event, which is how the engine receives a step's results."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    waits = (each for each in caught if "called a synchronizing" in str(each.message))
    found += [f"waited for the device at {each.filename}:{each.lineno}" for each in waits]


@contextmanager
def _emulated_waits(found: list[str]) -> Iterator[None]:
    """There is no device to wait for, so look for the operations that would have waited."""
    submit = GpuStream.submit

    def watched(stream: GpuStream, work: Callable[[], Any]) -> Any:
        try:
            with Tracer().watching():
                return submit(stream, work)
        except CaptureError as error:
            found.append(f"would wait for the device: a step {error}")
            raise

    with patch.object(GpuStream, "submit", watched):
        yield
