"""The client commands. Every `core` command imports their settings, so keep those light."""

from core.plugins import Command

COMMANDS = [
    Command(
        "bench throughput",
        "core_api.clients.bench.throughput:run",
        help="Measure a model's throughput on one batch of prompts, with no server",
        settings="core_api.clients.bench.settings:ThroughputSettings",
        spans_ranks=True,
    ),
    Command(
        "bench serve",
        "core_api.clients.bench.serve:run",
        help="Measure the latency and throughput of any OpenAI-compatible server",
        settings="core_api.clients.bench.settings:ServeBenchSettings",
    ),
    Command(
        "chat",
        "core_api.clients.chat.command:run",
        help="Chat in the terminal, with a server or a model",
        settings="core_api.clients.chat.settings:ChatSettings",
    ),
]
