"""The disposable process in which kernels are imported and tried."""

import resource
import sys
from datetime import timedelta
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import msgspec

from core.errors import summarize
from core.ipc.process import connect_to_parent
from core.kernels.messages import UNIMPORTABLE, TrialGroup, TrialRequest, TrialSetup, Verdict
from core.parallel import Group
from core.plugins import Registry
from core.plugins.faults import FAILURES
from core.settings import EngineSettings

if TYPE_CHECKING:
    from core.platforms import Platform


def _join(group: TrialGroup, platform: "Platform") -> Group:
    from torch import distributed

    timeout = platform.trial_deadline
    client = distributed.TCPStore(*group.store, timeout=timedelta(seconds=timeout))  # type: ignore[attr-defined]
    store = distributed.PrefixStore(group.key, client)  # type: ignore[attr-defined]
    rank, size = group.rank, len(group.devices)
    return Group(
        rank, size, platform.connect(store, Group(rank, size), group.address, timeout), store
    )


def run_trial(
    trial: TrialRequest, platform: "Platform", group: TrialGroup | None = None
) -> Verdict:
    from core.kernels.compare import mismatch
    from core.kernels.timer import KernelTimer
    from core.kernels.workloads import Size

    try:
        for path in filter(None, (trial.load, trial.repack)):
            resolve_name(path)
    except FAILURES as error:  # a library may be installed later, and retrying is cheap
        return Verdict(f"{UNIMPORTABLE}: {summarize(error)}", cacheable=False)
    try:
        op = resolve_name(trial.op)
        spec = msgspec.json.decode(trial.spec, type=resolve_name(trial.spec_class))
        timer = partial(KernelTimer, op, spec, trial.load, trial.repack, platform)
        if trial.tuning_seconds:
            timer().tune(Size.of(*trial.timed), trial.tuning_seconds)
            return Verdict()
        ranks = _join(group, platform) if group else None
        if fault := mismatch(op, spec, trial.load, trial.repack, platform, trial.sizes, ranks):
            return Verdict(fault)
        if not trial.timed:
            return Verdict()
        timed = timer()
        return Verdict(seconds=timed.seconds(map(Size.of, trial.timed)), layout=timed.layout())
    except Exception as error:  # such as running out of memory, or a missing compiler
        return Verdict(f"raised {summarize(error)}", cacheable=False)


def _imported_packages() -> tuple[str, ...]:
    names = {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names
    return tuple(sorted(name for name in names if not name.startswith("__")))


def main() -> None:
    channel = connect_to_parent(TrialSetup | TrialRequest)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected here
    setup = channel.receive()
    try:
        settings = EngineSettings.model_validate_json(setup.settings)
        platform = Registry.discover(settings).load(setup.platform)(settings, setup.place)
    except Exception as error:
        return channel.send(Verdict(summarize(error)))
    channel.send(Verdict())
    while True:
        verdict = run_trial(channel.receive(), platform, setup.group)
        channel.send(msgspec.structs.replace(verdict, packages=_imported_packages()))


if __name__ == "__main__":
    try:
        main()
    except EOFError:
        raise SystemExit(0) from None
