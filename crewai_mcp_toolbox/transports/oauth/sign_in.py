"""One sign-in: registration, the person's consent in a browser or the client's own credentials, and the token."""

import asyncio
import contextlib
import secrets
import sys
import time
import webbrowser
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import parse_qsl, urlsplit

import httpx
from mcp.client.auth import PKCEParameters
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters

from ...helpers.log import alert
from ...runtime.dispatch import ask
from ...runtime.tasks import Tasks
from ...settings.auth import OAuth
from .discovery import Discovered
from .issuer import Client, Endpoints, Refused, SignInError, Tokens, fields, origin
from .store import Grant, expiry

Form = dict[str, str | None]

_PORT_POLL = 0.05
_listening: set[int] = set()  # the fixed ports that this process's sign-ins hold


class Browser:
    """Shows the person the sign-in page, and listens on the loopback address that the browser comes back to."""

    def __init__(self, settings: OAuth, name: str) -> None:
        self._settings, self._name = settings, name
        self._port = 0
        self._state: str | None = None
        self._tasks = Tasks()
        self._server: asyncio.Server | None = None
        self._answer: asyncio.Future[dict[str, str] | SignInError] = asyncio.get_running_loop().create_future()

    async def listen(self) -> str:
        """Return the redirect URI. Sign-ins that need the same port take turns."""
        given, give_up = self._settings.redirect_uri, time.monotonic() + self._settings.timeout
        port = urlsplit(given).port if given else self._settings.redirect_port
        while port in _listening and time.monotonic() < give_up:
            await asyncio.sleep(_PORT_POLL)
        if port and port not in _listening:
            _listening.add(port)
            self._port = port
        try:
            self._server = await asyncio.start_server(self._accept, "127.0.0.1", port)
        except OSError:
            raise SignInError(f"redirect_port {port} is in use. Free it, or choose another") from None
        return given or f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/callback"

    def close(self) -> None:
        self._tasks.cancel()
        if self._server is not None:
            self._server.close()
        _listening.discard(self._port)

    async def visit(self, url: str, state: str) -> dict[str, str]:
        """Send the person to the URL, and return the query that they come back with."""
        self._state = state
        self._tasks.start(self._show(url))  # not awaited: opening a browser can block until it closes
        await asyncio.wait([self._answer], timeout=self._settings.timeout)
        if not self._answer.done():
            raise SignInError(f"nobody signed in within the OAuth timeout ({self._settings.timeout:g} s)")
        answer = self._answer.result()
        if isinstance(answer, SignInError):
            raise answer
        return answer

    async def _show(self, url: str) -> None:
        try:
            await ask(self._settings.on_url or partial(_open, self._name), url)
        except SignInError as error:
            self._finish(error)
        except Exception as error:
            self._finish(SignInError(f"on_url raised {type(error).__name__}"))

    def _finish(self, answer: dict[str, str] | SignInError) -> None:
        if not self._answer.done():
            self._answer.set_result(answer)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks.start(self._serve(reader, writer)).add_done_callback(lambda _: writer.close())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(Exception):
            target = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
            query = dict(parse_qsl(urlsplit(target).query, keep_blank_values=True))
            ours = self._state is not None and query.get("state") == self._state  # any local page can call here
            status, text = ("200 OK", "You can close this window.") if ours else ("404 Not Found", "Not found.")
            head = f"HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {len(text)}\r\nConnection: close"
            writer.write(f"{head}\r\n\r\n{text}".encode())
            if ours:
                self._finish(query)


def _open(name: str, url: str) -> None:
    """The terminal names the server, since the page cannot say which of several entries it is for."""
    if has_terminal := sys.stderr is not None and sys.stderr.isatty():
        print(f"Sign in to {name} in the browser, or open this address:\n{url}", file=sys.stderr, flush=True)
    if not webbrowser.open(url) and not has_terminal:
        raise SignInError("there is no browser or terminal. Pass OAuth(on_url=...) to show the sign-in address")


@dataclass(frozen=True)
class SignIn:
    settings: OAuth
    server: str
    url: str
    endpoints: Endpoints
    found: Discovered

    async def run(self, scope: str | None) -> Grant:
        """Raises SignInError or Unavailable, with the cause."""
        settings, found = self.settings, self.found
        if settings.grant == "client_credentials":
            client = self._given_client()
            form = {"scope": scope, **await self._assertion(client)}
        else:
            with contextlib.closing(Browser(settings, self.server)) as browser:
                redirect_uri = await browser.listen()
                client = self._given_client() if settings.client_id else await self._new_client(redirect_uri, scope)
                form = await self._consent(browser, client, redirect_uri, scope)
        form.update(grant_type=settings.grant, resource=resource_for(settings, found.resource))
        client, tokens = await self._exchange(client, form)
        return Grant(
            version=1,
            issuer=found.issuer,
            token_endpoint=found.metadata.token_endpoint,
            resource=found.resource,
            client_id=client.id,
            client_secret=None if settings.client_id else client.secret,
            auth_method=client.auth_method,
            access_token=tokens.access_token,
            refresh_token=tokens.refresh_token,
            expires_at=expiry(tokens.expires_in),
            scope=tokens.scope or scope,
        )

    async def _exchange(self, client: Client, form: Form) -> tuple[Client, Tokens]:
        """A registration may give a secret and be wrong about how to send it, so the other ways are tried too."""
        others = ("client_secret_post", "client_secret_basic", "none") if client.secret else ()
        refusals = []
        for method in dict.fromkeys([client.auth_method, *(() if self.settings.client_id else others)]):
            try:
                each = replace(client, auth_method=method)
                return each, await self.endpoints.tokens(self.found.metadata.token_endpoint, each, form)
            except Refused as refusal:
                refusals.append(refusal)
                if refusal.code in ("invalid_grant", "invalid_scope", "invalid_target"):  # the client was accepted
                    raise
        raise refusals[0]

    def _given_client(self) -> Client:
        return self._client(str(self.settings.client_id), self.settings.client_secret)

    def _client(self, client_id: str, secret: str | None, method: str | None = None) -> Client:
        offered = self.found.metadata.token_endpoint_auth_methods_supported
        if not secret:
            return Client(client_id, None, "none")
        if method is None or (offered and method not in offered):
            is_basic = "client_secret_basic" in (offered or ["client_secret_basic"])
            method = "client_secret_basic" if is_basic else "client_secret_post"
        return Client(client_id, secret, method)

    async def _new_client(self, redirect_uri: str, scope: str | None) -> Client:
        metadata = self.found.metadata
        if self.settings.client_metadata_url and metadata.client_id_metadata_document_supported:
            return Client(self.settings.client_metadata_url, None, "none")
        asked = {
            "client_name": "crewai-mcp-toolbox",
            "application_type": "native",  # or an OpenID provider assumes "web", and refuses a loopback address
            "redirect_uris": [redirect_uri],
            "token_endpoint_auth_method": "none",
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            **({"scope": scope} if scope else {}),
        }
        url = metadata.registration_endpoint or f"{origin(self.url)}/register"
        response = await self.endpoints.send(httpx.Request("POST", url, json=asked))
        given = {key: value for key, value in fields(response).items() if isinstance(value, str) and value}
        if not response.is_success or "client_id" not in given:
            why = self.endpoints.explain(given, "Register a client at the issuer, and pass OAuth(client_id=...)")
            raise SignInError(f"Registration failed ({response.status_code}){why}")
        return self._client(given["client_id"], given.get("client_secret"), given.get("token_endpoint_auth_method"))

    async def _consent(self, browser: Browser, client: Client, redirect_uri: str, scope: str | None) -> Form:
        metadata, pkce = self.found.metadata, PKCEParameters.generate()
        if metadata.authorization_endpoint is None:
            raise SignInError("its authorization server has no sign-in page. Use grant='client_credentials'")
        if "S256" not in (metadata.code_challenge_methods_supported or ()):
            alert(
                "The authorization server of {server!r} does not advertise PKCE (S256), so a stolen code may be "
                "usable. Signing in anyway; tell the server's owner.",
                server=self.server,
            )
        query = {
            "response_type": "code",
            "client_id": client.id,
            "redirect_uri": redirect_uri,
            "state": secrets.token_urlsafe(32),
            "code_challenge": pkce.code_challenge,
            "code_challenge_method": "S256",
            "resource": resource_for(self.settings, self.found.resource),
            "scope": scope,
            **(self.settings.authorize_params or {}),
        }
        given = {key: value for key, value in query.items() if value is not None}
        page = httpx.URL(metadata.authorization_endpoint).copy_merge_params(given)
        answer = await browser.visit(str(page), given["state"])
        if answer.get("iss", metadata.issuer) != metadata.issuer:  # RFC 9207 allows no normalising
            raise SignInError("the browser came back from another authorization server than the one we sent it to")
        if "iss" not in answer and metadata.authorization_response_iss_parameter_supported:
            raise SignInError("the browser came back without the iss that its authorization server promises")
        if not answer.get("code"):
            raise SignInError(f"the sign-in was refused{self.endpoints.explain(answer)}")
        return {"code": answer["code"], "redirect_uri": redirect_uri, "code_verifier": pkce.code_verifier}

    async def _assertion(self, client: Client) -> Form:
        if not (key := self.settings.private_key):
            return {}
        signer = SignedJWTParameters(
            issuer=client.id, subject=client.id, signing_key=key, signing_algorithm=self.settings.signing_algorithm
        )
        return {
            "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            "client_assertion": await signer.create_assertion_provider()(self.found.metadata.issuer),
        }


def resource_for(settings: OAuth, own: str | None) -> str | None:
    """The ``resource`` parameter, where ``own`` is the server's own name for itself."""
    return own if settings.resource is True else settings.resource or None
