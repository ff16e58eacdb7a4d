"""fp8, MXFP4 and fpX weights: reading them, making them, and writing them out."""
