"""Serves the page's static files, which are the same on every server and so need no API key."""

from importlib.resources import files
from pathlib import PurePath

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",  # an attached image is shown from its data URL
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as HTML, even for our own scripts.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # so that an upgraded server never runs under older scripts
}


class PageFilesMiddleware:
    """ASGI middleware that answers for the page's files, and passes every other request on.

    The files are read once, so no path from a request ever reaches the file system.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._files = {
            "/" if file.name == "index.html" else f"/ui/{file.name}": (file.read_bytes(), kind)
            for file in (files("core_api.page") / "static").iterdir()
            if (kind := _MEDIA_TYPES.get(PurePath(file.name).suffix))
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") in ("GET", "HEAD") and scope["path"] in self._files:
            body, kind = self._files[scope["path"]]
            await Response(body, headers=_HEADERS, media_type=kind)(scope, receive, send)
        else:
            await self._app(scope, receive, send)
