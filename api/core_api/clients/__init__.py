from core.plugins import Command

COMMANDS: list[Command] = []
