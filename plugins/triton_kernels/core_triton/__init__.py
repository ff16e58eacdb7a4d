"""The Triton kernels and the runtime that the ROCm and CUDA platforms share."""
