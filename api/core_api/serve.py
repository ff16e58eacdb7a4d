"""`core serve`: bind the port, start the engine, and serve until stopped."""

import gc
import logging
import socket
import ssl
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from core.errors import StartupError, summarize
from core.plugins import Registry
from core_api.settings import ServeSettings
from core_api.startup import exit_on_sigterm, raise_file_limit, start_engine

if TYPE_CHECKING:
    from core_api.tracing import Tracer

log = logging.getLogger("core.api")

_STALLED_CLIENT_SECONDS = 300


def run(settings: ServeSettings, registry: Registry) -> int:
    started_at = time.monotonic()
    exit_on_sigterm(0)
    raise_file_limit()
    tls, tracer = _tls(settings), _tracer(settings.otlp_traces_endpoint)
    with _bind(settings.host, settings.port) as listener, closing(start_engine(settings)) as llm:
        import uvloop

        from core_api.server import Server
        from core_api.service import Service

        service = Service(llm, settings, settings.max_queue_length, settings.max_queued_tokens)
        server = Server(service, settings, tls, tracer)
        root = f"{'https' if tls else 'http'}://{_listen(listener, server.config.backlog)}"
        if not settings.api_key and not listener.getsockname()[0].startswith(("127.", "::1")):
            log.warning("Anyone who can reach this port can use it. --api-key guards it.")
        gc.freeze()
        log.info(
            "Serving %s at %s/v1, ready in %.1f s",
            service.names[0],
            root,
            time.monotonic() - started_at,
        )
        if settings.ui:
            log.info("To use it in a browser, open %s/", root)
        uvloop.run(server.serve_until_stopped(listener))
    return 0


def _tracer(endpoint: str | None) -> "Tracer | None":
    if not endpoint:
        return None
    try:
        from core_api.tracing import Tracer

        return Tracer(endpoint)
    except ImportError:
        raise StartupError(
            "--otlp-traces-endpoint needs OpenTelemetry. Install core-llm's `otel` extra."
        ) from None


def _tls(settings: ServeSettings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        return None
    files = (settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ca_certs)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        for path in filter(None, files):
            path.open().close()  # ssl's own error does not name the missing file
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
        if settings.ssl_ca_certs:
            context.load_verify_locations(settings.ssl_ca_certs)
    except OSError as error:
        raise StartupError(
            f"Cannot set up TLS: {summarize(error)}. --ssl-certfile and --ssl-ca-certs take PEM "
            "certificates, and --ssl-keyfile the certificate's own key, unencrypted."
        ) from None
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    return context


def _bind(host: str, port: int) -> socket.socket:
    """Bind before the model loads, so that a taken port fails at once. `_listen` comes later."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with suppress(AttributeError, OSError):  # disconnect a client that has stopped reading
            listener.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_CLIENT_SECONDS * 1000
            )
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    return listener


def _listen(listener: socket.socket, backlog: int) -> str:
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(backlog)
    except OSError as error:  # another server took the port while this one was loading
        raise _cannot_listen(host, port, error) from None
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _cannot_listen(host: str, port: int, error: Exception) -> StartupError:
    reason = getattr(error, "strerror", error)
    return StartupError(f"Cannot listen on {host}:{port}: {reason}. Change --host or --port.")
