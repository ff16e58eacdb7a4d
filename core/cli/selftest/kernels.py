"""Tries every kernel that fits a model, including the ones that would lose to a rival."""

from contextlib import closing

from msgspec import structs

from core.cli.selftest import checkpoints, timing
from core.cli.selftest.messages import Case, Outcome
from core.cli.selftest.session import Session
from core.kernels.compatibility import unsupported_reason
from core.kernels.trials import TrialRunner
from core.ops import Site
from core.platforms import Platform
from core.plugins import Kernel

Trial = tuple[Kernel, Site]


def try_kernels(session: Session, case: Case) -> Outcome:
    """Each trial also compiles its kernel, into the cache that the later stages use."""
    if skip := checkpoints.unavailable(session, case):
        return skip
    if session.models[case.model].role == "timing" and (reason := timing.too_large(session, case)):
        return Outcome(reason, "skip")
    return _run(*_fitting(session, case))


def try_the_rest(session: Session, case: Case) -> Outcome:
    """For --quick: one trial of each kernel that only the unserved families need."""
    trials: dict[str, Trial] = {}
    for model in session.models.values():
        family = structs.replace(case, model=model.name)
        if model.role in ("family", "embedding") and not checkpoints.unavailable(session, family):
            for kernel, site in _fitting(session, family)[1]:
                if kernel.name not in session.job.tried:
                    trials.setdefault(kernel.name, (kernel, site))
    return _run(session.platform, list(trials.values()))


def _fitting(session: Session, case: Case) -> tuple[Platform, list[Trial]]:
    model = session.meta_model(checkpoints.served(session, case), case)
    pairs = ((k, site) for site in model.sites for k in session.kernels if k.op == site.op.name)
    fitting = [
        (k, site) for k, site in pairs if not unsupported_reason(k, site.spec, model.platform)
    ]
    return model.platform, fitting


def _run(platform: Platform, trials: list[Trial]) -> Outcome:
    if not trials:
        return Outcome("no kernel is left to try", "skip")
    with closing(TrialRunner(platform)) as runner:
        verdicts = [(kernel, site, runner.judge(kernel, site, False)) for kernel, site in trials]
    faults = [f"{k.name} [{site.spec}] {v.fault}" for k, site, v in verdicts if v.fault]
    figures = {"kernels": sorted({kernel.name for kernel, _ in trials})}
    total = f"{len(trials)} trials of {len(figures['kernels'])} kernels"
    if faults:
        return Outcome("\n".join([f"{len(faults)} of {total} failed", *faults]), "fail", figures)
    return Outcome(total, figures=figures)
