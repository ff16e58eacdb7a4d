"""The pieces of `core.testing`, for tests that look inside the engine as they compare."""

from pydoc_data.topics import topics

from core.testing.oracle import (
    all_logprobs,
    differences,
    expected_logprobs,
    reference_model,
    scored,
    scoring,
    tiny,
)

__all__ = [
    "PROSE",
    "all_logprobs",
    "assert_no_leak",
    "errors",
    "expected_logprobs",
    "reference_model",
    "scored",
    "tiny",
]

PROSE = topics["execmodel"] + topics["exceptions"]
"""English from Python's own manual, which every machine has."""


def errors(llm, model, prompt, decode=0):
    """Absolute logprob differences, through the prompt and `decode` sampled tokens."""
    (output,) = llm.generate(prompt, scoring(decode))
    assert output.prompt_token_ids == list(prompt)
    return differences(output, model, decode)


def assert_no_leak(llm):
    scheduler = llm._engine.scheduler
    assert not scheduler.busy
    assert not any(scheduler.stats.held_by_group.values())
