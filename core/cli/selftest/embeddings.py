"""Serves a seeded embedding model through `LLM`, and compares its vectors with transformers'."""

from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import AutoModel

from core import LLM
from core.cli.selftest import checkpoints, serving
from core.cli.selftest.messages import Case, Outcome
from core.cli.selftest.session import Session
from core.testing.checkpoints import random_tokens

_FP32_BOUND, _16_BIT_BOUND = 1e-4, 0.03
_MEAN_POOLING = {"pooling_type": "MEAN", "use_activation": False}


def check_vectors(session: Session, case: Case) -> Outcome:
    """Prompts of ragged lengths that take several steps, with graphs and without."""
    if skip := checkpoints.unavailable(session, case):
        return skip
    folder, settings = checkpoints.served(session, case), serving.engine_settings(session, case)
    longest, count = (70, 5) if session.options.emulate else (200, 64)
    lengths = [longest, *(1 + 7 * n % 40 for n in range(count))]
    prompts = [random_tokens(length, seed) for seed, length in enumerate(lengths)]
    settings |= {"runner": "pooling", "pooler_config": _MEAN_POOLING}
    settings |= dict.fromkeys(("max_model_len", "max_num_batched_tokens"), longest + 8)
    expected = _mean_states(AutoModel.from_pretrained(folder, dtype=torch.float32), prompts)
    bound = _FP32_BOUND if case.settings.get("dtype") == "float32" else _16_BIT_BOUND

    differences, faults = {}, []
    for mode, eager in serving.modes(session).items():
        with (
            LLM(folder, **settings | {"enforce_eager": eager}) as llm,
            session.platform.watch_stalls() or nullcontext([]) as stalls,
        ):
            outputs = llm.embed(prompts, use_tqdm=False)
        vectors = torch.tensor([each.outputs.embedding for each in outputs])
        differences[mode] = ((vectors - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
        if differences[mode] > bound:
            faults.append(f"{mode}: a vector differs by {differences[mode]:.2g} of its length")
        faults += [f"{mode}: {each}" for each in serving.counted(stalls)]
    faults += serving.logged_faults(session)
    summary = f"largest relative difference {max(differences.values()):.2g} (bound {bound:g})"
    figures = {"measure": "relative", "bound": bound, "differences": differences}
    return Outcome("\n".join([summary, *faults]), "fail" if faults else "pass", figures)


@torch.no_grad()
def _mean_states(model: torch.nn.Module, prompts: list[list[int]]) -> Tensor:
    return torch.cat([model(torch.tensor([each])).last_hidden_state.mean(1) for each in prompts])
