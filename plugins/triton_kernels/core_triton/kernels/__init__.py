"""The kernels. Only these modules import Triton, and only once a kernel is chosen."""
