"""Child processes, the typed channels between them, and their heartbeat. Imports no torch."""
