"""Puts a token on each request, and refreshes it or signs in when the server asks.

The SDK's provider is not used: it holds a lock across every request, so calls would queue behind a slow one, and its
flow can be corrected only through private methods that differ from release to release.
"""

import asyncio
import contextlib
import copy
import ssl
from collections.abc import AsyncGenerator, Callable
from contextvars import ContextVar

import httpx
from mcp.client.auth.utils import extract_field_from_www_auth

from ...exceptions import MCPConnectionError
from ...helpers.redaction import Redactor
from ...helpers.threads import in_thread
from ...settings.auth import OAuth
from .discovery import discover
from .issuer import Client, Endpoints, SignInError, Unavailable
from .sign_in import SignIn, resource_for
from .store import Grant, TokenStore, expiry

sign_in_pause: ContextVar[Callable[[], contextlib.AbstractContextManager[object]] | None] = ContextVar(
    "sign_in_pause", default=None
)
"""Set for a request that may ask a person to sign in. It pauses that request's deadline meanwhile."""

_MOST_RENEWALS = 2  # new tokens that one request may ask the issuer for
_MOST_ATTEMPTS = 5  # times that it may be sent, counting the tokens that other requests renewed
_STEP_SECONDS = 30.0
_STEP_BYTES = 1 << 20


class Authorizer(httpx.Auth):
    def __init__(
        self, settings: OAuth, name: str, url: str, redact: Redactor, tls: Callable[[], ssl.SSLContext]
    ) -> None:
        self._settings = settings
        self._name = name
        self._url = str(httpx.URL(url).copy_with(userinfo=b"", query=None, fragment=None))
        self._redact = redact
        self._endpoints = Endpoints(tls, _STEP_SECONDS, _STEP_BYTES, redact)
        self._store = TokenStore(settings, url, name)
        self._grant: Grant | None = None
        self._take(self._store.load())
        self._renewing = asyncio.Lock()
        self._refreshing: asyncio.Task[bool | MCPConnectionError] | None = None
        self._failed: MCPConnectionError | None = None

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        refusal: httpx.Response | None = None
        used, renewals = self._grant, 0
        for _ in range(_MOST_ATTEMPTS):
            if refusal is not None or (used and used.expired):
                # A fresh token that is refused as well needs a sign-in, not another refresh.
                renewals += await self._renew(used, refusal, refresh=not renewals)
            if used := self._grant:
                request.headers["authorization"] = f"Bearer {used.access_token}"
            refusal = yield request
            # Both refusals come before the request runs, so sending it again is no replay.
            if renewals == _MOST_RENEWALS or (refusal.status_code != 401 and not _wants_scope(refusal)):
                return
            await refusal.aread()  # now, since the request's deadline will be paused during a sign-in

    async def _renew(self, stale: Grant | None, refusal: httpx.Response | None, *, refresh: bool) -> bool:
        """Replace the token. True if the issuer gave a new one, and False if someone else had already got one."""
        failed_before = self._failed
        async with self._renewing:
            if self._failed is not None and self._failed is not failed_before:
                raise copy.copy(self._failed)  # one sign-in for all who waited, not one each
            if self._grant is not stale:
                return False
            if await self._refresh(stale, ask=refresh and not (refusal and _wants_scope(refusal))):
                return True
            if refusal is None or _replaces(self._grant, stale):
                return False
            await self._sign_in(refusal)
            return True

    async def _refresh(self, stale: Grant | None, *, ask: bool) -> bool:
        """A refresh goes on if its request is cancelled, since the issuer may already have spent the refresh token."""
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.ensure_future(self._refresh_under_lock(stale, ask))
        outcome = await asyncio.shield(self._refreshing)
        if isinstance(outcome, MCPConnectionError):
            raise copy.copy(outcome)
        return outcome

    async def _refresh_under_lock(self, stale: Grant | None, ask: bool) -> bool | MCPConnectionError:
        """The file is read again first: another process may have spent our refresh token, and saved its successor."""
        try:
            async with self._store.locked(self._endpoints.seconds * 2):
                self._take(await in_thread(self._store.changed))
                grant = self._grant
                if not ask or grant is None or not grant.refresh_token or _replaces(grant, stale):
                    return False
                return await self._exchange(grant)
        except Unavailable as error:
            return MCPConnectionError(
                f"The token for server {self._name!r} could not be refreshed ({error}). The request did not run. "
                "Try again when its authorization server is back.",
                server=self._name,
            )

    async def _exchange(self, grant: Grant) -> bool:
        client = Client(grant.client_id, grant.client_secret or self._settings.client_secret, grant.auth_method)
        form = {
            "grant_type": "refresh_token",
            "refresh_token": grant.refresh_token,
            "resource": resource_for(self._settings, grant.resource),
            "scope": grant.scope if self._settings.resource is False else None,  # it then names the audience
        }
        try:
            await in_thread(self._store.bind_secret, grant.issuer)
            tokens = await self._endpoints.tokens(grant.token_endpoint, client, form)
            fresh = {"access_token": tokens.access_token, "expires_at": expiry(tokens.expires_in)}
            fresh["refresh_token"] = tokens.refresh_token or grant.refresh_token
            renewed = Grant.model_validate({**grant.model_dump(), **fresh})
        except (SignInError, ValueError):
            grant.refresh_token = None
            return False
        await self._keep(renewed)
        return True

    async def _sign_in(self, refusal: httpx.Response) -> None:
        pause = sign_in_pause.get() if self._settings.grant == "authorization_code" else contextlib.nullcontext
        if pause is None:
            raise self._failure(SignInError("nobody is at hand to sign in"), refusal)
        try:
            with pause():
                found = await discover(self._endpoints, self._url, refusal, self._settings)
                await in_thread(self._store.bind_secret, found.issuer)
                sign_in = SignIn(self._settings, self._name, self._url, self._endpoints, found)
                await self._keep(await sign_in.run(self._scope(refusal, found.scope)))
        except Exception as error:
            self._failed = self._failure(error, refusal)
            raise copy.copy(self._failed) from None

    def _scope(self, refusal: httpx.Response, suggested: str | None) -> str | None:
        """The scope to ask for. One that the user gave is never widened."""
        given, wanted = self._settings.scope, (suggested or "").split()
        if not _wants_scope(refusal):
            return given or suggested
        if not given:
            held = (self._grant and self._grant.scope) or ""  # a step up must not lose it
            return " ".join(dict.fromkeys([*held.split(), *wanted])) or None
        if more := " ".join(each for each in wanted if each not in given.split()):
            raise SignInError(f"it wants more than the scope {given!r}. To allow that, add {more!r} to scope")
        return given

    def _take(self, grant: Grant | None) -> None:
        if grant is not None:
            self._grant = grant
            names = ("access_token", "refresh_token", "client_secret")
            self._redact.learn((name, getattr(grant, name) or "") for name in names)

    async def _keep(self, grant: Grant) -> None:
        self._take(grant)
        await in_thread(self._store.save, grant)

    def _failure(self, error: Exception, response: httpx.Response) -> MCPConnectionError:
        if isinstance(error, SignInError):
            words = str(error)
        elif isinstance(error, Unavailable):
            words = f"{error}. Check that it is running, and check verify and any proxy"
        else:  # a library's text may quote a key or a token
            words = f"{type(error).__name__}. Check the arguments of OAuth(...)"
        return MCPConnectionError(
            f"Server {self._name!r} needs authorization (HTTP {response.status_code}), which failed: "
            f"{self._redact(words)}. The request did not run.",
            server=self._name,
            status_code=response.status_code,
        )


def _replaces(grant: Grant | None, stale: Grant | None) -> bool:
    return grant is not None and grant is not stale and not grant.expired


def _wants_scope(response: httpx.Response) -> bool:
    return response.status_code == 403 and extract_field_from_www_auth(response, "error") == "insufficient_scope"
