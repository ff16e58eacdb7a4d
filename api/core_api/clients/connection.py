"""A streaming HTTP client for any OpenAI-compatible server."""

import ipaddress
import os
import re
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec import Struct

from core.errors import CoreError, StartupError, summarize
from core_api.clients.settings import ClientSettings

T = TypeVar("T")
_CONNECT_SECONDS = 30


class RequestError(CoreError):
    """A request was refused, or its response was incomplete."""


class UnreachableError(RequestError):
    """No connection to the server could be made."""


class Delta(Struct):
    """The new part of a streamed chat message."""

    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class Choice(Struct):
    """One choice of a chunk. A completion has `text`, and a chat has `delta`."""

    text: str | None = None
    delta: Delta | None = None
    finish_reason: str | None = None

    @property
    def content(self) -> str:
        return (self.delta.content if self.delta else self.text) or ""

    @property
    def reasoning(self) -> str:
        return (self.delta and (self.delta.reasoning or self.delta.reasoning_content)) or ""

    @property
    def has_output(self) -> bool:
        return bool(self.content or self.reasoning or (self.delta and self.delta.tool_calls))


class PromptDetails(Struct):
    """The part of `usage` that counts prefix cache hits."""

    cached_tokens: int | None = None


class Usage(Struct):
    """A request's token counts, as the server reports them."""

    prompt_tokens: int
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class Chunk(Struct):
    """One event of a stream. It declares only the fields that the clients read."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class Model(Struct):
    """One entry of /v1/models."""

    id: str
    max_model_len: int | None = None


class _ModelList(Struct):
    """The response of /v1/models."""

    data: list[Model]


class Connection:
    """An HTTP session with one server. Create, use and close it in the same event loop."""

    def __init__(
        self, url: str, settings: ClientSettings, headers: Mapping[str, str] | None = None
    ) -> None:
        self.url = url if re.search(r"/v\d", urlsplit(url).path) else f"{url}/v1"
        if not (settings.key.isascii() and settings.key.isprintable()):
            raise StartupError("The API key should be one line of ASCII. Check --api-key.")
        self._proxy = _proxy_for(url)
        self._session = aiohttp.ClientSession(
            # A connection limit would silently queue requests in the client. Idle connections are
            # closed early, since the server might otherwise close one just as it is reused.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1, ssl=not settings.insecure),
            headers={"Authorization": f"Bearer {settings.key}"} if settings.key else {},
        )
        self._session.headers.update(headers or {})

    async def aclose(self) -> None:
        await self._session.close()

    async def find_model(self, name: str | None) -> Model:
        """Return the named model, even if the server does not list it, or else the first listed."""
        url, models = f"{self.url}/models", []
        try:
            async with self._request("GET", url, None, _CONNECT_SECONDS) as response:
                models = _decode(await response.read(), _ModelList).data
        except RequestError as error:
            if isinstance(error, UnreachableError):
                raise
            if not name:
                raise RequestError(f"Cannot list the models at {url}. {error}") from None
        if not name and not models:
            raise RequestError(f"{url} lists no model. Name one with --model.")
        for model in models:
            if not name or model.id == name:
                return model
        return Model(str(name))

    async def stream(
        self, url: str, body: Mapping[str, Any], timeout: float | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """Yield a response's chunks, and raise if it ends early. Closing this disconnects."""
        fields = {"stream": True, "stream_options": {"include_usage": True}, **body}
        fields = {name: value for name, value in fields.items() if value is not None}
        finished = False
        async with self._request("POST", url, fields, timeout) as response:
            if response.content_type in ("application/json", "text/html"):
                raise RequestError(
                    f"The reply is not a stream: {_error_message(await response.read())}"
                )
            async for data in events(response.content.iter_any()):
                if data.strip() == b"[DONE]":
                    break
                if (chunk := _decode(data, Chunk)).error:
                    raise RequestError(f"The stream ended in an error: {_error_message(data)}")
                finished |= any(choice.finish_reason for choice in chunk.choices or ())
                yield chunk
        if not finished:
            raise RequestError("The stream ended before the answer did.")

    @asynccontextmanager
    async def _request(
        self, method: str, url: str, body: Any, timeout: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        limits = aiohttp.ClientTimeout(total=timeout, sock_connect=_CONNECT_SECONDS)
        try:
            async with self._session.request(
                method, url, json=body, timeout=limits, proxy=self._proxy, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise RequestError(await _describe_status(response))
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            through = " through the proxy" if self._proxy else ""
            raise UnreachableError(
                f"Cannot reach {self.url}{through}: {_describe_connect_error(error)}."
            ) from None
        except TimeoutError:
            raise RequestError(f"The reply took more than {timeout:g} s.") from None
        except aiohttp.ClientPayloadError:
            raise RequestError("The server hung up in the middle of its reply.") from None
        except aiohttp.ClientError as error:
            raise RequestError(f"The connection failed: {summarize(error)}") from None


async def events(received: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Yield the data of each server-sent event, skipping comments such as keep-alives."""
    rest, data = b"", []
    async for data_received in received:
        *lines, rest = (rest + data_received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:].strip())
            elif not line.strip():
                if any(data):
                    yield b"\n".join(data)
                data = []


def _decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"The reply is not OpenAI's ({error}): {_error_message(data)}") from None


async def _describe_status(response: aiohttp.ClientResponse) -> str:
    cause = _error_message(await response.read()) or response.reason
    if response.status in (401, 403):
        return f"HTTP {response.status}: {cause} (The key comes from --api-key or OPENAI_API_KEY.)"
    if location := response.headers.get("Location"):
        return f"HTTP {response.status}: the server has moved to {location}. Use that address."
    return f"HTTP {response.status}: {cause}"


def _error_message(body: bytes) -> str:
    """Extract the message. Servers use `error.message`, `error`, `message`, `detail` or HTML."""
    try:
        found = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError):
        found = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        found = found.get(key, found) if isinstance(found, dict) else found
    text = " ".join(str(found).split())
    return text if len(text) <= 400 else text[:397] + "..."


def _describe_connect_error(error: OSError) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted. Set SSL_CERT_FILE, or pass --insecure"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed. If it serves plain HTTP, use http://"
    if isinstance(error, TimeoutError):
        return f"no answer in {_CONNECT_SECONDS} s"
    return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error.strerror)


def _proxy_for(url: str) -> str | None:
    """Return the proxy that the environment names, unless the URL is on this machine."""
    parts = urlsplit(url)
    local = parts.hostname == "localhost"
    with suppress(ValueError):
        address = ipaddress.ip_address(parts.hostname or "")
        local = address.is_loopback or address.is_unspecified
    if local or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = urllib.request.getproxies().get(parts.scheme)
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")
