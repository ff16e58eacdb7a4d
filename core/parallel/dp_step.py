from dataclasses import dataclass


@dataclass
class DPStep:
    """What the model runner tells the MoE layers about the current step, under DP attention."""

    ragged: bool = False
    """Whether the ranks' numbers of tokens may differ. All ranks agree on this."""
