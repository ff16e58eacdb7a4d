"""The seeded requests, and the bounds on how far their logprobs may be from transformers'."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from core.cli.selftest import checkpoints
from core.cli.selftest.messages import Case
from core.cli.selftest.session import Session
from core.testing.checkpoints import random_tokens
from core.testing.oracle import reference_model

_FP32_BOUND = 0.002
_FP32_OUTLIERS = 0.001  # a router's near tie may fall either way, which moves that token's logprob
_16_BIT_BOUND = 0.04
_SLACK = 3.0  # on a group's summed differences, so that one such tie cannot fail a short request


@dataclass(frozen=True)
class Answer:
    """What Core said about one request."""

    prompt: list[int]
    output: list[int]
    logprobs: Tensor
    """Of every token but the prompt's first."""


class Oracle:
    """Transformers in fp32 on the host, with the bound that suits a case's precision."""

    def __init__(self, session: Session, case: Case) -> None:
        self._model = reference_model(checkpoints.dequantized(session, case))
        self._emulated = bool(session.options.emulate)
        self._exact = case.settings.get("dtype") == "float32"
        self.bound = _FP32_BOUND if self._exact else _16_BIT_BOUND
        if case.format:
            self.bound = session.formats[case.format].tolerance
        self.measure = "largest" if self._exact else "mean"
        self.new_tokens = 4 if self._emulated else 8
        self.request_counts = (1, 3) if self._emulated else (1, 64, 256)

    def prompts(self, count: int) -> list[list[int]]:
        """One that spans many pages and passes any window, and short ones of ragged lengths."""
        lengths = [60 if self._emulated else 200, *(2 + 7 * n % 16 for n in range(1, count))]
        vocabulary = self._model.get_input_embeddings().num_embeddings  # type: ignore[operator]
        return [random_tokens(n, 1000 * count + i, vocabulary) for i, n in enumerate(lengths)]

    def compare(self, answers: list[Answer]) -> tuple[float, str | None]:
        """The difference in logprobs by this case's measure, and the fault if there is one."""
        if short := [each for each in answers if len(each.output) != self.new_tokens]:
            return torch.nan, f"a request got {len(short[0].output)} of {self.new_tokens} tokens"
        errors = self._errors(answers)
        everything = torch.cat(errors)
        if not everything.isfinite().all():
            return torch.nan, "some logprobs are not finite"
        figure = everything.mean().item()
        if self._exact:
            kept = len(everything) - int(_FP32_OUTLIERS * len(everything))
            figure = everything.kthvalue(kept).values.item()
        # One mean over everything would hide a fault that is confined to decoding, or to a request.
        groups = {
            "the prompts": torch.cat([each[: 1 - self.new_tokens] for each in errors]),
            "decoding": torch.cat([each[1 - self.new_tokens :] for each in errors]),
            **{f"request {index}": each for index, each in enumerate(errors)},
        }
        for name, group in groups.items():
            if group.sum() > self.bound * len(group) + _SLACK:
                return figure, f"the mean difference in {name} is {group.mean():.2g}"
        if self._exact and figure > self.bound:
            return figure, f"the largest difference is {figure:.2g}"
        return figure, None

    @torch.no_grad()
    def _errors(self, answers: list[Answer]) -> list[Tensor]:
        """Sequences of one length go through transformers together, so that none is padded."""
        by_length = defaultdict(list)
        for index, answer in enumerate(answers):
            by_length[len(answer.prompt)].append(index)
        errors = {}
        for indices in by_length.values():
            tokens = torch.tensor([answers[i].prompt + answers[i].output for i in indices])
            logprobs = self._model(tokens, use_cache=False).logits[:, :-1].float().log_softmax(-1)
            expected = logprobs.gather(2, tokens[:, 1:, None])[..., 0]
            for index, row in zip(indices, expected, strict=True):
                errors[index] = (answers[index].logprobs - row).abs()
        return [errors[index] for index in range(len(answers))]
