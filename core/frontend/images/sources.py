"""Reads the bytes of images from data URLs, and from the hosts that the server may ask."""

import asyncio
import base64
import binascii
import re
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING
from urllib.parse import unquote

from core.errors import printable

if TYPE_CHECKING:
    from aiohttp import ClientSession
    from yarl import URL

FETCH_SECONDS = 30
"""The time in which all of a request's remote images must arrive."""
_MAX_REDIRECTS = 5
_MAX_FETCHED_IMAGES = 8
"""A request's remote images may together have the bytes of this many of the largest."""
_CONNECTIONS = 8
_DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
_STANDARD_BASE64 = str.maketrans("-_", "+/", " \t\r\n=")


class ImageError(Exception):
    """Says what is wrong with an image, as the rest of a sentence that begins by naming it."""

    number = 0
    """The image's index in its request, where the code that raises this knows it."""


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ImageError(f"has more bytes than --max-image-bytes, {limit}. Send a smaller one.")


def is_remote(source: object) -> bool:
    return isinstance(source, str) and not _DATA_URL.match(source)


def read_data_url(url: str, max_bytes: int) -> bytes:
    """Its media type is ignored, since clients often state the wrong one."""
    header = _DATA_URL.match(url)
    if not header or not header[1].strip().lower().endswith("base64"):
        raise ImageError("is not in base64. Send it as data:image/png;base64,...")
    text = unquote(url[header.end() :]).translate(_STANDARD_BASE64)
    check_size(len(text) * 3 // 4, max_bytes)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise ImageError("is not valid base64.") from None


class Fetcher:
    """Downloads the images of one request. It sends nothing to a host that is not allowed, whether
    a URL or a redirect names it."""

    def __init__(self, hosts: Collection[str], max_bytes: int) -> None:
        self._hosts, self._max_bytes = hosts, max_bytes
        self._bytes_left = _MAX_FETCHED_IMAGES * max_bytes

    def fetch(self, urls: Sequence[tuple[int, str]]) -> dict[str, bytes]:
        """Return the content of each URL, which comes with the number of its image."""
        checked: dict[str, tuple[int, URL]] = {}
        for number, url in urls:
            try:
                checked.setdefault(url, (number, self._allowed(url)))
            except ImageError as error:
                error.number = number
                raise
        with ThreadPoolExecutor(1) as thread:  # the caller's own may be running an event loop
            contents = thread.submit(asyncio.run, self._fetch_all([*checked.values()])).result()
        return dict(zip(checked, contents, strict=True))

    def _allowed(self, text: str, base: "URL | None" = None) -> "URL":
        """The parsed URL is what gets requested, so no other parser can read its host anew."""
        from yarl import URL

        verb = "is redirected to" if base else "is at"
        try:
            url = base.join(URL(text)) if base else URL(text.strip())
            host = url.raw_host or ""
        except ValueError:
            raise ImageError(f"{verb} a URL that is not valid.") from None
        if url.scheme not in ("http", "https") or not host:
            raise ImageError(f"{verb} a URL that is not http or https. Send it as a data URL.")
        if host.lower().removesuffix(".") not in self._hosts:
            raise ImageError(
                f"{verb} the host {printable(host[:100])}, which is not among "
                "--allowed-media-domains. Send it as a data URL."
            )
        return url

    async def _fetch_all(self, urls: list[tuple[int, "URL"]]) -> list[bytes]:
        import aiohttp

        async def fetch(number: int, url: "URL") -> bytes:
            try:
                async with asyncio.timeout(FETCH_SECONDS):
                    return await self._download(session, url)
            except ImageError as error:
                failure = error
            except TimeoutError:
                failure = ImageError(f"did not arrive in {FETCH_SECONDS} seconds.")
            except (aiohttp.ClientError, ValueError) as error:
                failure = ImageError(f"could not be fetched ({type(error).__name__}).")
            failure.number = number
            raise failure

        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept": "image/*", "Accept-Encoding": "identity"},
            auto_decompress=False,
        ) as session:
            try:
                async with asyncio.TaskGroup() as group:  # the first failure cancels the rest
                    downloads = [group.create_task(fetch(*each)) for each in urls]
            except* ImageError as failures:
                raise failures.exceptions[0] from None
        return [each.result() for each in downloads]

    async def _download(self, session: "ClientSession", url: "URL") -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
                    url = self._allowed(response.headers["Location"], url)
                    continue
                if response.status != 200:
                    raise ImageError(f"could not be fetched (status {response.status}).")
                check_size(response.content_length or 0, self._max_bytes)
                content = bytearray()
                async for piece in response.content.iter_any():
                    content += piece
                    self._count(len(content), len(piece))
                return bytes(content)
        raise ImageError(f"is redirected more than {_MAX_REDIRECTS} times.")

    def _count(self, of_image: int, new: int) -> None:
        check_size(of_image, self._max_bytes)
        self._bytes_left -= new
        if self._bytes_left < 0:
            limit = f"{_MAX_FETCHED_IMAGES} times --max-image-bytes"
            raise ImageError(f"takes the request's downloads over {limit}. Send fewer.")
