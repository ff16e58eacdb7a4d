"""Tries every kernel that fits a model, including the ones that would lose to a rival."""

from collections.abc import Container
from contextlib import closing

from core.cli.selftest import checkpoints, timing
from core.cli.selftest.messages import Case, Outcome
from core.cli.selftest.session import Session
from core.kernels.fit import kernel_misfit
from core.kernels.trials import TrialRunner


def try_kernels(session: Session, case: Case, known: Container[str] = ()) -> Outcome:
    """Each trial also compiles its kernel, into the cache that the later stages use."""
    if not session.kernels:
        return Outcome(f"the {session.entry.name} platform has no kernels", "skip")
    if skip := checkpoints.unavailable(session, case):
        return skip
    settings = session.settings(case)
    if session.models[case.model].role == "timing":
        settings["load_format"] = "dummy"
        if reason := timing.too_large(session, case):
            return Outcome(reason, "skip")
    model = session.meta_model(checkpoints.served(session, case), settings)
    trials = [
        (kernel, site)
        for site in model.sites
        for kernel in session.kernels
        if kernel.op == site.op.name
        and kernel.name not in known
        and not kernel_misfit(kernel, site.spec, model.platform)
    ]
    if not trials:
        return Outcome("it has no kernel that is still untried", "skip")
    with closing(TrialRunner(model.platform)) as runner:
        verdicts = [(kernel, site, runner.judge(kernel, site, False)) for kernel, site in trials]
    faults = [f"{k.name} [{site.spec}] {v.fault}" for k, site, v in verdicts if v.fault]
    figures = {"kernels": sorted({kernel.name for kernel, _ in trials})}
    total = f"{len(trials)} trials of {len(figures['kernels'])} kernels"
    if faults:
        return Outcome("\n".join([f"{len(faults)} of {total} failed", *faults]), "fail", figures)
    return Outcome(total, figures=figures)


def try_the_rest(session: Session, case: Case) -> Outcome:
    return try_kernels(session, case, known=session.job.tried)
