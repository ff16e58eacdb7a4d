"""A client of any OpenAI-compatible server."""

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
_PATIENCE_SECONDS = 30


class RequestError(CoreError):
    """A request was refused, or its answer broke off."""


class UnreachableError(RequestError):
    pass


class Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class Choice(Struct):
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
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class Chunk(Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class Model(Struct):
    id: str
    max_model_len: int | None = None


class _Listing(Struct):
    data: list[Model]


class Connection:
    """Make, use and close it in one event loop."""

    def __init__(
        self, url: str, settings: ClientSettings, headers: Mapping[str, str] | None = None
    ) -> None:
        self.url = url if re.search(r"/v\d", urlsplit(url).path) else f"{url}/v1"
        if not (settings.key.isascii() and settings.key.isprintable()):
            raise StartupError("The API key should be one line of ASCII. Check --api-key.")
        self._proxy = _proxy_for(url)
        self._session = aiohttp.ClientSession(
            # A limit would queue requests here, unseen. An idle connection is dropped before the
            # server does so, which could cross with a request.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1, ssl=not settings.insecure),
            headers={"Authorization": f"Bearer {settings.key}"} if settings.key else {},
        )
        self._session.headers.update(headers or {})

    async def aclose(self) -> None:
        await self._session.close()

    async def find_model(self, name: str | None) -> Model:
        """The first that is served, if none is named. A server need not list one that is."""
        url, models = f"{self.url}/models", []
        try:
            async with self._request("GET", url, None, _PATIENCE_SECONDS) as response:
                models = _decode(await response.read(), _Listing).data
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
        """Raises RequestError unless the answer is whole. Closing the stream hangs up."""
        fields = {"stream": True, "stream_options": {"include_usage": True}, **body}
        fields = {name: value for name, value in fields.items() if value is not None}
        finished = False
        async with self._request("POST", url, fields, timeout) as response:
            if response.content_type in ("application/json", "text/html"):
                raise RequestError(f"The reply is not a stream: {_cause(await response.read())}")
            async for data in events(response.content.iter_any()):
                if data.strip() == b"[DONE]":
                    break
                if (chunk := _decode(data, Chunk)).error:
                    raise RequestError(f"The stream ended in an error: {_cause(data)}")
                finished |= any(choice.finish_reason for choice in chunk.choices or ())
                yield chunk
        if not finished:
            raise RequestError("The stream ended before the answer did.")

    @asynccontextmanager
    async def _request(
        self, method: str, url: str, body: Any, timeout: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        limits = aiohttp.ClientTimeout(total=timeout, sock_connect=_PATIENCE_SECONDS)
        try:
            async with self._session.request(
                method, url, json=body, timeout=limits, proxy=self._proxy, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise RequestError(await _refusal(response))
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            through = " through the proxy" if self._proxy else ""
            raise UnreachableError(f"Cannot reach {self.url}{through}: {_why(error)}.") from None
        except TimeoutError:
            raise RequestError(f"The reply took more than {timeout:g} s.") from None
        except aiohttp.ClientPayloadError:
            raise RequestError("The server hung up in the middle of its reply.") from None
        except aiohttp.ClientError as error:
            raise RequestError(f"The connection failed: {summarize(error)}") from None


async def events(received: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """The data of each server-sent event, without comments such as keep-alives."""
    rest, data = b"", []
    async for piece in received:
        *lines, rest = (rest + piece).split(b"\n")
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
        raise RequestError(f"The reply is not OpenAI's ({error}): {_cause(data)}") from None


async def _refusal(response: aiohttp.ClientResponse) -> str:
    cause = _cause(await response.read()) or response.reason
    if response.status in (401, 403):
        return f"HTTP {response.status}: {cause} (The key comes from --api-key or OPENAI_API_KEY.)"
    if location := response.headers.get("Location"):
        return f"HTTP {response.status}: the server has moved to {location}. Use that address."
    return f"HTTP {response.status}: {cause}"


def _cause(body: bytes) -> str:
    """Servers put it in `error.message`, `error`, `message` or `detail`, or send a page."""
    try:
        found = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError):
        found = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        found = found.get(key, found) if isinstance(found, dict) else found
    text = " ".join(str(found).split())
    return text if len(text) <= 400 else text[:397] + "..."


def _why(error: OSError) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted. Set SSL_CERT_FILE, or pass --insecure"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed. If it serves plain HTTP, use http://"
    if isinstance(error, TimeoutError):
        return f"no answer in {_PATIENCE_SECONDS} s"
    return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error.strerror)


def _proxy_for(url: str) -> str | None:
    """The environment's, but never for this machine."""
    parts = urlsplit(url)
    local = parts.hostname == "localhost"
    with suppress(ValueError):
        address = ipaddress.ip_address(parts.hostname or "")
        local = address.is_loopback or address.is_unspecified
    if local or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = urllib.request.getproxies().get(parts.scheme)
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")
