"""A verdict for every flag of `vllm serve` and of ATOM's server.

docs/migration.md is generated from these tables.
"""

from collections.abc import Iterator

from core.plugins import ForeignFlag
from core_api.migration import atom, vllm_engine, vllm_models, vllm_server

VLLM = (*vllm_models.ROWS, *vllm_engine.ROWS, *vllm_server.ROWS)
ATOM = atom.ROWS
"""Only the flags that vLLM does not have."""


def foreign_flags() -> Iterator[ForeignFlag]:
    return (flag for row in (*VLLM, *ATOM) for flag in row.flags())
