"""The enumerations of csrc/kernels.h."""

ELEMENTS = {"float32": 0, "float16": 1, "bfloat16": 2}
ACTIVATIONS = {"silu": 0, "gelu_tanh": 1, "gelu": 2, "relu": 3}
