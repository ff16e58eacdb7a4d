"""The disposable process in which kernels are imported and tried."""

import resource
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import msgspec

from core.errors import summarize
from core.ipc.process import connect_to_parent
from core.kernels.messages import UNIMPORTABLE, TrialRequest, TrialSetup, Verdict
from core.plugins import Registry
from core.plugins.faults import FAILURES
from core.plugins.paths import configured
from core.settings import EngineSettings

if TYPE_CHECKING:
    from core.platforms import Platform


def judge(trial: TrialRequest, platform: "Platform") -> Verdict:
    from core.kernels import workloads
    from core.kernels.compare import mismatch
    from core.ops import Samples

    try:
        for path in filter(None, (trial.load, trial.repack)):
            resolve_name(path)
    except FAILURES as error:  # installing a library may mend it, and asking again is cheap
        return Verdict(f"{UNIMPORTABLE}: {summarize(error)}", lasting=False)
    try:
        op = resolve_name(trial.op)
        spec = msgspec.json.decode(trial.spec, type=op.spec)
        if fault := mismatch(op, spec, trial.load, trial.repack, platform):
            return Verdict(fault)
        if not trial.timed:
            return Verdict()
        samples = Samples(spec, platform, resolve_name(trial.repack) if trial.repack else None)
        kernel = configured(trial.load, platform.settings)
        workload = workloads.build(op, spec, kernel, samples, workloads.Size(32))
        return Verdict(seconds=platform.time(workload.call) if workload else 0)
    except Exception as error:  # as for want of memory, or of a compiler that may yet be installed
        return Verdict(f"raised {summarize(error)}", lasting=False)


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
        channel.send(judge(channel.receive(), platform))


if __name__ == "__main__":
    try:
        main()
    except EOFError:
        raise SystemExit(0) from None
