"""Runs an architecture that has no native class through transformers' own code.

transformers computes what lies between the matrices: norms, rope, activations and routing. Core
holds the matrices, the experts and the cache. A step's tokens are given to it as a batch of
sequences of length one, so that they meet only in Core's attention; `probe` checks that this
computes what transformers does by itself.
"""
