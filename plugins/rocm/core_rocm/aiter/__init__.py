"""Kernels from AMD's aiter library. Its API changes between releases, so each module imports only
what its own kernel needs, and passes optional arguments by keyword."""
