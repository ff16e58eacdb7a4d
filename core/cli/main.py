"""The entry point of `core`: finds the command, parses its settings and runs it."""

import argparse
import logging
import os
import select
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import core
from core.errors import CoreError, printable, suggest

if TYPE_CHECKING:
    from core.plugins import Registry


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            with ExitStack() as stack:
                return _run(sys.argv[1:] if argv is None else argv, stack)
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        if not _silence_closed_pipes():
            raise
        return 128 + signal.SIGPIPE


def _silence_closed_pipes() -> bool:
    """Point closed output pipes, as after `| head`, at /dev/null, and say if there were any.

    Otherwise Python would fail again as it flushes them at exit.
    """
    poller = select.poll()
    for descriptor in (1, 2):
        poller.register(descriptor, 0)
    closed = poller.poll(0)
    for descriptor, _ in closed:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return bool(closed)


def _run(argv: Sequence[str], stack: ExitStack) -> int:
    from core.cli.flags import parse_settings, select_plugins  # late, so that Ctrl-C is caught
    from core.loading.refusal import RefusalError
    from core.plugins.configuration import announce
    from core.settings import EngineSettings, ModelSettings

    program, settings = "core", None
    try:
        registry = select_plugins(argv)
        if not (called := _find_command(argv, registry)):
            return 2
        command, program = registry.commands[called[0]], f"core {called[0]}"
        settings = parse_settings(command, called[1], registry)
        if command.spans_ranks and isinstance(settings, EngineSettings):
            from core.frontend.supervision.launchers import torchrun, torchrun_rank
            from core.ipc.log_relay import relayed_stderr

            stack.enter_context(relayed_stderr(as_json=settings.log_format == "json"))
            settings = torchrun_rank.adopt(settings) if torchrun.detected() else settings
        if isinstance(settings, ModelSettings):
            announce(settings, registry)
        return registry.load(command.load)(settings, registry) or 0
    except CoreError as error:
        if getattr(settings, "log_format", None) == "json":
            logging.getLogger("core").error("%s: %s", program, error)
        else:
            lines = error.lines if isinstance(error, RefusalError) else [str(error)]
            print(f"{program}:", "\n".join(map(printable, lines)), file=sys.stderr)
        return 1


def _find_command(argv: Sequence[str], registry: "Registry") -> tuple[str, list[str]] | None:
    """The command's name and options. If there is no command, print the help instead."""
    from core.cli.flags import add_flags
    from core.cli.words import hyphenate
    from core.settings.base import flag
    from core.settings.plugins import PluginSelection

    commands = registry.commands
    listing = "\n".join(f"  {name:<17}{commands[name].help}" for name in sorted(commands))
    parser = argparse.ArgumentParser(
        prog="core",
        usage="core COMMAND [options]",
        description=f"An LLM inference and serving engine.\n\ncommands:\n{listing}",
        epilog="`core COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"core {core.__version__}")
    add_flags(parser, PluginSelection.model_fields)
    parser.add_argument("command", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("options", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments = parser.parse_args([*map(hyphenate, argv)])
    if (name := arguments.command) is None:
        parser.print_help()
        return None
    options = arguments.options
    if options and f"{name} {options[0]}" in commands:
        name = f"{name} {options.pop(0)}"
    if name not in commands:
        family = [each for each in commands if each.startswith(f"{name} ")]
        advice = f" Try: {', '.join(family)}." if family else suggest(name, commands)
        parser.error(f"there is no command {name!r}.{advice}{registry.faults()}")
    early = [
        f"{flag(key)}={value}"
        for key in PluginSelection.model_fields
        for value in getattr(arguments, key) or ()
    ]
    return name, early + options
