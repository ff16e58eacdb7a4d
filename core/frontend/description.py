"""The report of `AsyncLLM.describe`, made from what the supervisors know."""

from typing import Any

import msgspec

from core.engine.report import KernelReport
from core.frontend.supervision.supervisor import ReplicaState, Supervisor
from core.loading.source import ModelSource


def describe_engine(source: ModelSource, supervisors: list[Supervisor]) -> dict[str, Any]:
    ready = supervisors[0].started.result()
    report = {
        "task": _task(source),
        "device": ready.device,
        "max_num_seqs": ready.max_num_seqs,
        "kernels": _kernels(supervisors[0]),  # every replica has the same
        "replicas": [*map(_replica, supervisors)],
    }
    return msgspec.to_builtins(report)


def _task(source: ModelSource) -> str:
    if not source.pooling:
        return "generate"
    return "classify" if source.pooling.labels else "embed"


def _kernels(supervisor: Supervisor) -> list[KernelReport]:
    """Only the first rank of each stage runs trials, so only it knows why a kernel lost."""
    by_site: dict[tuple[str, str], KernelReport] = {}
    for rank in supervisor.reports:
        for kernel in rank.kernels:
            by_site.setdefault((kernel.op, kernel.spec), kernel)
    return [by_site[site] for site in sorted(by_site)]


def _replica(supervisor: Supervisor) -> dict[str, Any]:
    return {
        "state": _state(supervisor),
        "failure": supervisor.failure,
        "restarts": supervisor.restarts,
        "recent_restarts": [{"time": at, "cause": why} for at, why in supervisor.recent_restarts],
        "memory": [rank.memory for rank in supervisor.reports],
    }


def _state(supervisor: Supervisor) -> str:
    if (state := supervisor.state) is not ReplicaState.UNAVAILABLE:
        return state.name.lower()
    if not supervisor.is_up:
        return "restarting"
    return "quarantine" if supervisor.journal.in_quarantine else "unavailable"
