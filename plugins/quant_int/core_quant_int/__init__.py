"""Integer weight formats for Core: AWQ, GPTQ, compressed-tensors and GGUF."""
