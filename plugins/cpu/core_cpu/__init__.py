"""The CPU platform: native kernels, and decode steps replayed in one native call."""
