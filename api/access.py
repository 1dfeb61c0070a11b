"""Who may call. It guards every route, so a new router needs no checks of its own."""

import base64
import hmac
from urllib.parse import urlsplit

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from api.problems import Problem
from api.settings import Settings, ip_address, is_loopback

OPEN_PATHS = ("/healthz", "/readyz", "/openapi.json")


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not self._is_our_name(host):
            detail = f"The service does not answer to the name {host[:100]!r}. Add it to SHARDWRIGHT_ALLOWED_HOSTS."
            return Problem.of(400, detail).response()
        # A browser names the site that made it send a request, and any site can make it post to this machine.
        if "origin" in headers and headers["origin"].partition("://")[2].lower() != host.lower():
            return Problem.of(403, "Pages of other sites may not call the service.").response()
        if scope["path"] not in OPEN_PATHS and not self._has_token(headers.get("authorization", "")):
            scheme = "Basic" if "text/html" in headers.get("accept", "") else "Bearer"
            detail = "The token is missing or wrong. Send `Authorization: Bearer TOKEN`, or set SHARDWRIGHT_TOKEN."
            return Problem.of(401, detail).response({"WWW-Authenticate": f'{scheme} realm="Shardwright"'})
        # PostgreSQL cannot even look for such an id.
        if "\0" in scope["path"]:
            return Problem.of(404, "No path holds a NUL character.").response()
        return None

    def _is_our_name(self, host: str) -> bool:
        """A foreign name that resolves to this machine would let a foreign page read the answers."""
        settings = self._settings
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        if is_loopback(name) or name in settings.allowed_hosts:
            return True
        # Off loopback the token keeps others out, and probes and launchers use whatever name reaches the service.
        return not is_loopback(settings.host) and (not settings.allowed_hosts or ip_address(name) is not None)

    def _has_token(self, authorization: str) -> bool:
        if self._settings.token is None:
            return True
        scheme, _, credentials = authorization.partition(" ")
        offered = credentials.strip().encode("latin-1")
        if scheme.lower() == "basic":
            # A browser asks for a user name, which can be anything, and takes the token as the password.
            try:
                offered = base64.b64decode(offered).partition(b":")[2]
            except ValueError:
                return False
        elif scheme.lower() != "bearer":
            return False
        return hmac.compare_digest(offered, self._settings.token.get_secret_value().encode())
