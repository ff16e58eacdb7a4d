"""The model runner of embedding, scoring and classification models."""

import torch
from msgspec.structs import replace
from torch import Tensor

from core.platforms.stream import Tensors
from core.step.schedule import GrammarMasks
from core.worker.input_builder import DecodeShape, StepInputs
from core.worker.messages import PaddedSize, WorkerInput
from core.worker.model_runner import ModelRunner


class PoolingRunner(ModelRunner):
    """A model runner whose steps hold only prompts, and end by pooling in place of sampling."""

    def _prepare_inputs(self, step: WorkerInput) -> StepInputs:
        """Even a step of single tokens runs as prefills, so that no decode graph is needed."""
        size = step.padded_size or PaddedSize(sum(step.scheduled.token_counts), False, 0)
        return super()._prepare_inputs(replace(step, padded_size=size))

    @torch.no_grad()
    def _finish(
        self, step: WorkerInput, inputs: StepInputs, hidden: Tensor, masks: GrammarMasks
    ) -> Tensors:
        """Every request gets a vector. The scheduler keeps those of prompts that end here."""
        if not (self.is_last_stage and step.scheduled.rows):
            return {}
        pooler = self.graph_runner.model.get_submodule("pooling")
        return {"pooled": pooler(hidden, inputs.batch, len(step.scheduled.rows))}

    def warm_up_processors(self) -> None:
        """There are no logits to process."""

    def _capture(self, shape: DecodeShape | int) -> None:
        if isinstance(shape, int):
            super()._capture(shape)
