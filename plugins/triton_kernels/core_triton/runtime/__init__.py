"""The GPU platform, in three modes: on a real GPU, emulated on the CPU, and compiling only."""
