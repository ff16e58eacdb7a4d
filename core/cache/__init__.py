"""Who holds which page of the KV cache. Only bookkeeping: the tensors belong to the layers."""
