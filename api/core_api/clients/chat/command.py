"""`core chat`: reads messages and slash commands, and streams the answers."""

import asyncio
import os
import re
import sys

from core.errors import CoreError, EngineDeadError, StartupError, suggest
from core.plugins import Registry
from core.settings import EngineSettings, flag
from core_api.clients.chat.backends import ChatBackend, LocalBackend, RemoteBackend
from core_api.clients.chat.conversation import Conversation
from core_api.clients.chat.settings import ChatSampling, ChatSettings
from core_api.clients.chat.terminal import Terminal

HELP = '''\
/clear              Forget the conversation
/retry              Answer the last message again
/undo               Take the last message back
/system [TEXT]      Replace the system prompt, or show it
/set [NAME [VALUE]] Show the sampling options, or set one, or unset it
/exit               Leave, as Ctrl-D does
Ctrl-C stops an answer. Between """ and """, a message may have several lines.'''

_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL)


def run(settings: ChatSettings, registry: Registry) -> int:
    terminal = Terminal()
    if settings.quick in registry.quant_formats and not settings.server:
        raise StartupError(f"Here -q is --quick. Type --quantization {settings.quick}.")
    # The event loop runs only during an answer. asyncio.Runner turns Ctrl-C into its cancellation.
    with asyncio.Runner() as runner:
        backend: ChatBackend
        if settings.server:
            if unused := _engine_flags(settings):
                terminal.note(f"With a server, these have no effect: {', '.join(unused)}.")
            backend = runner.run(RemoteBackend.connect(settings.server, settings))
        else:
            backend = LocalBackend(settings)
        sampling = settings.model_dump(include=set(ChatSampling.model_fields), exclude_none=True)
        conversation = Conversation(backend, terminal, settings.system_prompt, sampling)
        try:
            if settings.quick is not None:
                runner.run(conversation.ask(_quick_message(settings.quick)))
            else:
                if terminal.interactive:
                    terminal.note(f"Chatting with {backend.title}. /help lists the commands.")
                _chat_loop(runner, conversation, terminal)
        except BrokenPipeError:  # such as into `head`; redirect, or the flush at exit fails too
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        finally:
            runner.run(backend.aclose())
    return 0


def _engine_flags(settings: ChatSettings) -> list[str]:
    """Return the engine flags that the user gave, which a remote server cannot honour."""
    # The client uses the first two itself. The third is filled with the plugins' defaults.
    engine_only = EngineSettings.model_fields.keys() - {"model", "seed", "plugin_settings"}
    given = settings.model_fields_set & engine_only
    return sorted(flag(name) for name in given if not os.getenv(f"CORE_{name.upper()}"))


def _quick_message(quick: str) -> str:
    message = sys.stdin.read().removeprefix("\ufeff").strip() if quick == "-" else quick
    if not message.strip():
        raise StartupError("--quick has no message to send.")
    return message


def _chat_loop(runner: asyncio.Runner, conversation: Conversation, terminal: Terminal) -> None:
    """On a terminal, an error is shown and the chat goes on. With piped input, it ends the chat."""
    while True:
        answering = False
        try:
            text, fenced = terminal.read()
            answering = True
            if not fenced and (command := _COMMAND.fullmatch(text.rstrip())):
                if command[1] in ("/exit", "/quit", "/bye"):
                    return
                runner.run(_run_command(command[1], command[2] or "", conversation, terminal))
            elif text.strip():
                runner.run(conversation.ask(text))
        except EOFError:
            if terminal.interactive:
                terminal.note("")
            return
        except KeyboardInterrupt:
            if not terminal.interactive:
                raise
            terminal.note("Stopped." if answering else "\nCtrl-D or /exit leaves.")
        except CoreError as error:
            if not terminal.interactive or isinstance(error, EngineDeadError):
                raise
            terminal.note(str(error))


async def _run_command(
    name: str, argument: str, conversation: Conversation, terminal: Terminal
) -> None:
    match name:
        case "/help" | "/?":
            terminal.note(HELP)
        case "/clear":
            conversation.clear()
            terminal.note("The conversation is forgotten.")
        case "/retry":
            await conversation.retry()
        case "/undo":
            terminal.note(f"Took back: {conversation.undo():.70}")
        case "/system":
            conversation.system = argument or conversation.system
            terminal.note(f"System prompt: {conversation.system or 'none'}")
        case "/set":
            if argument:
                _set_option(conversation, *argument.replace("=", " ").split(maxsplit=1))
            values = (
                f"{name} {conversation.sampling.get(name, 'unset')}"
                for name in ChatSampling.model_fields
            )
            terminal.note(", ".join(values))
        case _:
            advice = suggest(name, re.findall(r"^/\w+", HELP, re.MULTILINE)) or " /help lists them."
            raise CoreError(f"There is no command {name}.{advice} A space before it sends it.")


def _set_option(conversation: Conversation, name: str = "", value: str | None = None) -> None:
    name = name.lstrip("-").replace("-", "_")
    if (parsed := getattr(ChatSampling.create({name: name}, **{name: value}), name)) is None:
        conversation.sampling.pop(name, None)
    else:
        conversation.sampling[name] = parsed
