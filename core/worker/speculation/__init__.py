"""Speculative decoding.

A drafter writes its drafts after each request's newest token. The next step runs some of them too,
samples at every position as it always would, and accepts a draft only if it equals the token that
was sampled there. Sampling noise depends on the position alone, so the output is unchanged.
"""
