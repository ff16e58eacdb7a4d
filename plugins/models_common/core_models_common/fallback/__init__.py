"""Runs an architecture that has no native class through transformers' own code.

transformers computes what lies between the matrices: norms, rope, activations and routing. Core
holds the matrices, the experts and the cache. A step's tokens go through the model as a batch of
sequences of length one, so that they interact only in Core's attention.

`skeleton` takes the weights out of transformers' model, `probe` checks that it still computes the
same, and `model` puts Core's layers in their place.
"""
