"""What every check is given: the platform, the plugins' cases and the engine's settings."""

import json
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from core.cli.selftest.messages import Case, Job
from core.cli.selftest.settings import SelftestSettings
from core.engine.meta_model import MetaModel, open_platform
from core.errors import CoreError
from core.loading.source import describe_without_download
from core.parallel.layout import ParallelLayout
from core.platforms import usable_cores
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.plugins.configuration import configure

if TYPE_CHECKING:
    from core.testing import FormatCase, ModelCase

_DUMMY = {"load_format": "dummy", "skip_tokenizer_init": True}


class Session:
    """One case's view of the self-test, in a worker."""

    def __init__(self, job: Job, options: SelftestSettings, registry: Registry) -> None:
        self.job, self.options, self.registry = job, options, registry
        self.scratch = Path(job.scratch)
        self.entry = choose_platform(registry, options.platform, options.emulate)
        self.kernels = [each for each in registry.kernels if self.entry.name in each.platforms]
        self._common: dict[str, Any] = {
            "platform": self.entry.name,
            "emulate": options.emulate,
            "plugins": options.plugins,
            "disable_plugin": options.disable_plugin,
            "cache_dir": str(self.scratch / "cache"),
            "tuning_seconds": 0,  # its workers share the device, so timings would mislead
        }
        self.platform = open_platform(*configure(**self._common))
        torch.set_num_threads(max(1, usable_cores() // job.jobs))

    @property
    def on_host(self) -> bool:
        return self.platform.device.type == "cpu"

    @cached_property
    def declared(self) -> tuple[list[Any], dict[str, str]]:
        """The plugins' cases, and by path the reason why any others could not be loaded."""
        entries: list[Any] = [*self.registry.models.values(), *self.registry.quant_formats.values()]
        cases, faults = [], {}
        for path in dict.fromkeys(entry.selftest for entry in entries if entry.selftest):
            try:
                cases += self.registry.load(path)
            except CoreError as error:
                faults[path] = str(error)
        return cases, faults

    @cached_property
    def models(self) -> dict[str, "ModelCase"]:
        from core.testing import ModelCase

        return {each.name: each for each in self.declared[0] if isinstance(each, ModelCase)}

    @cached_property
    def formats(self) -> dict[str, "FormatCase"]:
        from core.testing import FormatCase

        return {each.name: each for each in self.declared[0] if isinstance(each, FormatCase)}

    def settings(self, case: Case) -> dict[str, Any]:
        """The keywords with which a case's engine starts."""
        model = self.models[case.model]
        return {
            **self._common,
            "model_impl": "native",
            "strict_kernels": bool(self.kernels),
            # Ranks that share their host with other cases are slow, and one that dies has failed.
            "step_timeout": max(2, self.options.case_timeout),
            "load_timeout": max(2, self.options.case_timeout),
            "max_restarts": 0,
            **(_DUMMY if model.role == "timing" else {}),
            **model.settings,
            **(self.formats[case.format].settings if case.format else {}),
            **case.settings,
        }

    def meta_model(self, folder: Path, case: Case) -> MetaModel:
        """The first rank's share of the model, without its weights."""
        settings, registry = configure(model=folder, **self.settings(case))
        platform, groups = open_platform(settings, registry), ParallelLayout.of(settings).groups()
        return MetaModel.build(
            describe_without_download(settings, registry), platform, registry, groups
        )

    def log(self) -> str:
        """What this case's processes have logged so far."""
        return Path(self.job.log).read_text(errors="replace")


def as_variables(keywords: dict[str, Any]) -> dict[str, str]:
    """Engine settings as the environment of a command."""

    def text(value: Any) -> str:
        if isinstance(value, tuple):
            return ",".join(value)
        return value if isinstance(value, str) else json.dumps(value)

    return {f"CORE_{key.upper()}": text(v) for key, v in keywords.items() if v is not None}
