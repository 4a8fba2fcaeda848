"""What every request passes before any of its body is read: Host, Origin, token and size."""

import hashlib
import re
import secrets
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tbsg_runtime.base.limits import MAX_PICTURE_BYTES
from tbsg_runtime.server.lane import busy
from tbsg_runtime.server.settings import Settings, is_loopback

COOKIE = "tbsg"
PUBLIC = ("/health", "/page/", "/docs", "/openapi.json")  # as prefixes; they say nothing of the videos
# A browser sends a cookie to every port of a host. So the page calls the API under a path that only it knows, and the
# cookie is for that path alone.
SESSION_PATH = re.compile(r"^/s/[0-9a-f]{32}(?=/)")
MAX_JSON_BYTES = 4 << 20
HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),  # No other site may embed a video or a thumbnail.
    (b"referrer-policy", b"same-origin"),
]


def cookie_value(token: str) -> str:
    """A player cannot send a header, so the page trades the token for a cookie."""
    return hashlib.sha256(token.encode()).hexdigest()


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app, self.settings, self._posting = app, settings, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        received, is_post = 0, scope["method"] == "POST"
        scope["path"] = SESSION_PATH.sub("", scope["path"])
        request = HTTPConnection(scope)

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            self._check_size(request, received)
            return message

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *HEADERS]
            await send(message)

        try:
            self._check(request)
            if is_post and self._posting >= self.settings.queue:
                raise busy()
        except HTTPException as refusal:
            await JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)(scope, receive, marked)
            return
        self._posting += is_post
        try:
            await self.app(scope, limited, marked)
        finally:
            self._posting -= is_post

    def _check(self, request: HTTPConnection) -> None:
        headers, token, path = request.headers, self.settings.token, request.scope["path"]
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        try:
            name, origin = urlsplit(f"//{host}").hostname, origin and urlsplit(origin.lower()).netloc
        except ValueError:
            raise HTTPException(400, "The Host or Origin header is malformed.") from None
        # Another site can point its own name at this machine. Where there is a token, that gains it nothing.
        if not token and (not is_loopback(name) or "@" in host):
            raise HTTPException(403, "This server answers only to localhost. To use another name, give it a token.")
        if origin is not None and origin != host:
            raise HTTPException(403, "Requests from other sites are refused.")
        if token and path != "/" and not path.startswith(PUBLIC):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            offers = [
                (given if scheme.lower() == "bearer" else "", token),
                (request.cookies.get(COOKIE, ""), cookie_value(token)),
            ]
            if not any(secrets.compare_digest(offered.encode(), wanted.encode()) for offered, wanted in offers):
                raise HTTPException(401, "This server needs its token.", {"WWW-Authenticate": "Bearer"})
        if (length := headers.get("content-length", "")).isdecimal():
            self._check_size(request, int(length))

    def _check_size(self, request: HTTPConnection, size: int) -> None:
        if size > MAX_JSON_BYTES and not request.headers.get("content-type", "").lower().startswith("multipart/"):
            raise HTTPException(413, f"A request that is not an upload may have {MAX_JSON_BYTES >> 20} MB.")
        if size > MAX_PICTURE_BYTES + MAX_JSON_BYTES and request.scope["path"] == "/search":
            raise HTTPException(413, f"The picture is larger than the limit of {MAX_PICTURE_BYTES >> 20} MB.")
        if size > self.settings.max_body_bytes:
            limit = f"{self.settings.max_body_bytes >> 20:,} MB"
            raise HTTPException(413, f"The upload is larger than this server's limit of {limit} (--max-upload-mb).")
