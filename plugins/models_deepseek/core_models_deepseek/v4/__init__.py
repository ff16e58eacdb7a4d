"""DeepSeek V4, Flash and Pro. Modules have the names of DeepSeek's own checkpoints."""
