import argparse
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

import core
from core.errors import CoreError, printable, suggest


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(argv)
    except KeyboardInterrupt:
        return 130


def _run(argv: Sequence[str] | None) -> int:
    from core.cli.flags import parse_settings  # here, where Ctrl-C is already caught
    from core.plugins import Registry
    from core.settings import EngineSettings

    registry = Registry.discover()
    commands = registry.commands
    listing = "\n".join(f"  {name:<17}{commands[name].help}" for name in sorted(commands))
    parser = argparse.ArgumentParser(
        prog="core",
        usage="core COMMAND [options]",
        description=f"An LLM inference and serving engine.\n\ncommands:\n{listing}",
        epilog="`core COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"core {core.__version__}")
    parser.add_argument("command", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("options", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    if (name := arguments.command) is None:
        parser.print_help()
        return 2
    options = arguments.options
    if options and f"{name} {options[0]}" in commands:
        name = f"{name} {options.pop(0)}"
    if name not in commands:
        family = [each for each in commands if each.startswith(f"{name} ")]
        advice = f" Try: {', '.join(family)}." if family else suggest(name, commands)
        parser.error(f"there is no command {name!r}.{advice}{registry.faults()}")

    try:
        settings = parse_settings(commands[name], options, registry)
        if commands[name].spans_ranks and isinstance(settings, EngineSettings):
            from core.supervision.launchers import torchrun, torchrun_rank

            settings = torchrun_rank.adopt(settings) if torchrun.detected() else settings
        return resolve_name(commands[name].load)(settings, registry) or 0
    except CoreError as error:
        print(f"core {name}: {printable(str(error))}", file=sys.stderr)
        return 1
