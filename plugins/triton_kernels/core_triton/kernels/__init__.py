"""The Triton kernels. Each module is imported only when one of its kernels is chosen."""
