"""The `core` command. Subcommands come from plugins, and their flags from their settings."""

from core.cli.main import main

__all__ = ["main"]
