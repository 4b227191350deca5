"""What a request must pass before anything parses it: the key, the host name, and the body's type, size and pace."""

import asyncio
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samebits.server.failures import ApiError
from samebits.server.settings import MAX_FULL_BODIES, Settings


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings, self._limits = app, settings, settings.limits
        self._held = 0  # bytes, in the bodies of all open requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        body = bytearray()
        try:
            try:
                self._check_headers(scope, Headers(scope=scope))
                if not await self._read(receive, body):
                    return
            except ApiError as error:
                return await error.response()(scope, receive, send)
            unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, replay, send)
        finally:
            self._held -= len(body)

    def _check_headers(self, scope: Scope, headers: Headers) -> None:
        settings = self._settings
        if settings.api_key and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), settings.api_key.encode()):
                raise ApiError(401, "send the server's key as Authorization: Bearer KEY", code="invalid_api_key")
        # A web page can reach loopback under its own site's name, or with a form, which cannot claim to be JSON.
        if settings.local_only and not _is_local(headers.get("host", "localhost"), settings.host):
            raise ApiError(403, "without --api-key or --allow-no-key, the Host header must be a loopback name")
        self._check_size(int(headers.get("content-length", 0)))
        if scope["method"] == "POST" and not re.match(r"(?i)application/json\s*(;|$)", headers.get("content-type", "")):
            raise ApiError(415, "send the header Content-Type: application/json")

    async def _read(self, receive: Receive, body: bytearray) -> bool:
        """False if the client left."""
        try:
            async with asyncio.timeout(self._limits.client_timeout):
                while (message := await receive())["type"] == "http.request":
                    piece = message.get("body", b"")
                    self._check_size(len(body) + len(piece))
                    if self._held + len(piece) > MAX_FULL_BODIES * self._limits.max_body_bytes:
                        raise ApiError(429, "too many large requests are open; try again", code="queue_full")
                    body += piece
                    self._held += len(piece)
                    if not message.get("more_body"):
                        return True
        except TimeoutError:
            raise ApiError(408, f"the body took over {self._limits.client_timeout} s (--client-timeout)") from None
        return False

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.max_body_bytes):
            raise ApiError(413, f"the body is over this server's limit of {limit:,} bytes (--max-body-bytes)")


def _is_local(host_header: str, own_name: str) -> bool:
    name = re.sub(r":\d*$", "", host_header).strip("[]").lower()
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name in ("localhost", own_name.lower())
