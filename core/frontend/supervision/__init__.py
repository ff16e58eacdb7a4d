"""Launches the engine's processes, monitors them and restarts them. Imports no torch."""
