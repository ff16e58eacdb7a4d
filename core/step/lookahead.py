"""How far a request can run ahead of its committed tokens. Imports no torch.

The scheduler schedules a step before it has seen the last one's result, and with speculation it
cannot know how many drafts were accepted. So it reserves upper bounds, which all derive from here.
`lookahead` is the most drafts that a request has in one step, and is 0 without speculation.
"""

_MAX_STEPS_IN_FLIGHT = 2
"""The most steps in flight that sample for one request: one running, and one queued."""


def decode_tokens(lookahead: int) -> int:
    """The most tokens that a request runs in a decode step: its newest, and its drafts."""
    return 1 + lookahead


def uncommitted_drafts(lookahead: int, pending: int) -> int:
    """The most draft positions that a request may use, once its next step has run.

    Each of its `pending` steps in flight may accept a full set of drafts. The next step verifies
    another set, and then proposes one more. A drafter that runs a block caches its last draft too.
    """
    return lookahead * (pending + 2) + bool(lookahead)


def max_overrun(lookahead: int) -> int:
    """The most positions that a request may use beyond the tokens that the host has committed."""
    sampled = _MAX_STEPS_IN_FLIGHT + 1  # a token by each step in flight, and one by the next step
    following = 1  # MTP reads the token after each one that it runs
    return sampled + following + uncommitted_drafts(lookahead, _MAX_STEPS_IN_FLIGHT)
