"""`core selftest`.

`command` runs the cases of `table` in a `pool` of `worker` processes, and writes a `report`. A case
names a check in `kernels`, `serving`, `server` or `timing`. Only the workers import torch.
"""
