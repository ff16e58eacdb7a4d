"""A process that plans for an absent GPU, and prints what it finds as JSON.

Triton's own binder gives each launch's key. Tensors are on the meta device, where reading one on
the host, or making a shape that depends on values, raises.
"""

import json
import random
import sys
from pkgutil import resolve_name

import torch

from core.engine.meta_model import MetaModel
from core.kernels.compatibility import trial_sizes
from core.kernels.selection import choose_kernels
from core.loading.source import describe_without_download
from core.messages import Sampling, pack_arguments
from core.ops import Samples
from core.parallel import Group
from core.parallel.layout import Groups
from core.platforms import Tracer
from core.plugins import Registry
from core.plugins.choice import choose_platform
from core.settings import EngineSettings
from core.step.schedule import Admission, PromptLogprobsSpan, SchedulerOutput
from core.worker.messages import WorkerInput

PROCESSORS = {"bias": pack_arguments([1, 0, 3, 1.0]), "bad_words": pack_arguments([[[3, 4]]])}


def random_step(generator, meta_model, max_len):
    requests = generator.choice([1, 2, 3, generator.randint(1, meta_model.max_seqs)])
    counts, drafts = [1] * requests, 0
    if generator.random() < 0.6:
        for _ in range(generator.randint(1, 3)):
            room = min(meta_model.max_tokens - sum(counts), max_len // 4)
            counts[generator.randrange(requests)] += int(room ** generator.random()) if room else 0
    else:
        drafts = generator.randint(0, meta_model.lookahead)
    rows = generator.sample(range(meta_model.max_seqs), requests)
    sampling = Sampling(9, 0, 1, presence_penalty=generator.choice([0, 1]), processors=PROCESSORS)
    pages = [[1]] * len(meta_model.page_bytes())
    new = [Admission(row, [0] * 3, 3, 0, pages, sampling) for row in rows[:2]]
    sampled = [i for i in range(requests) if drafts or generator.random() < 0.8]
    spans = [PromptLogprobsSpan(0, 1, counts[0] - 1, 2)] if counts[0] > 1 else []
    scheduled = SchedulerOutput(
        rows, counts, sampled, generator.randint(4, max_len), new, [(0, 0, 1, 2)], spans
    )
    scheduled.top_logprobs = dict.fromkeys(range(min(len(sampled), 1)), 2)
    return WorkerInput(scheduled, drafts, meta_model.lookahead)


def main(target, ranks, settings):
    settings, registry = EngineSettings(**json.loads(settings)), Registry.discover()
    platform = resolve_name(choose_platform(registry, "auto", target).load).stand_in(
        settings, target
    )
    source = describe_without_download(settings, registry)
    meta_model = MetaModel.build(source, platform, registry, Groups(Group(0, int(ranks))))
    choices, max_len = choose_kernels(meta_model.sites, registry, platform), source.max_len
    with platform.launches() as launches:

        def keys():
            found = {launch.variant for launch in launches}
            launches.clear()
            return found

        for choice in choices:
            choice.bind(None)
            site = choice.site
            if choice.provider == "triton":
                sizes = trial_sizes(choice.kernel, site.spec, platform)
                samples = Samples(site.spec, platform, site.repack, sizes)
                list(site.op.trial(site.implementation, site.spec, samples))
        tried = keys()
        meta_model.planned.load(max_len)
        runner = meta_model.model_runner(meta_model.uniform_cache(max_len))
        runner.profile_run()
        warmed = keys()

        runner = meta_model.model_runner(meta_model.uniform_cache(max_len, 40000))
        generator = random.Random(0)
        for _ in range(30):
            with Tracer().watching():
                runner.run(random_step(generator, meta_model, max_len))
        served = keys()
    sets = {"served": served, "unwarmed": served - warmed, "untried": warmed - tried}
    print(json.dumps({name: sorted(map(str, each)) for name, each in sets.items()}))


if __name__ == "__main__":
    with torch.no_grad():
        main(*sys.argv[1:])
