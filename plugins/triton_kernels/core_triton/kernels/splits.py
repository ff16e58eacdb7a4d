"""Lets the last of the programs that share a result finish it, which saves a second launch."""

import triton
import triton.language as tl


@triton.jit
def is_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Count this program as done. True in the last of `programs` that share the counter, which may
    then read what the others stored. The counter is left at zero for the next launch."""
    tl.debug_barrier()  # one thread counts, so every thread's stores must come first
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.store(counter, 0, last)
    return last
