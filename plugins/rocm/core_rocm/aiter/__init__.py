"""AMD's aiter library, as kernels. Its names drift between releases, so each kernel has a module
that imports only its own, and passes optional arguments by keyword."""
