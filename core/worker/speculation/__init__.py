"""Speculative decoding.

A drafter writes its guesses after each row's newest token. The next step runs some of them too,
samples at every position as it always would, and keeps a guess only where it equals the token
sampled there. Noise depends on the position alone, so the output is what it would have been.
"""
