"""The sizes at which the symmetric-memory all-reduce changes its path."""

ONE_SHOT_BYTES = 128 << 10
"""Up to here, each rank reads all the others' rows. Beyond, each sums a share for all."""
ALL_REDUCE_BYTES = 4 << 20
"""The size of the buffer. A larger sum goes to NCCL."""
