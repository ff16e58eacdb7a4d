"""The sizes at which aiter's all-reduce changes its path."""

ONE_STAGE_BYTES = 128 << 10
"""Up to here, each rank reads all the others' rows. Beyond, each sums a share for all."""
ALL_REDUCE_BYTES = 16 << 20
"""A larger sum goes to RCCL. aiter's buffers take three times this on each GPU."""
