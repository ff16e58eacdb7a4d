"""Decides which tokens each step computes, and which pages of the cache hold them.

This is only bookkeeping: the tensors belong to the layers, and nothing here imports torch.
"""
