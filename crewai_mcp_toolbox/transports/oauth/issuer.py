"""Requests to an authorization server, or issuer: their limits, the token request, and how a refusal is told."""

import base64
import contextlib
import re
import ssl
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, quote

import httpx

from ...helpers.redaction import Redactor, Secret
from ...helpers.text import shorten
from ...version import __version__
from ..bodies import content_type
from ..http import TooLarge, fetch

# Some token endpoints answer with a form unless asked for JSON, and firewalls refuse a request with no User-Agent.
_HEADERS = {"accept": "application/json", "user-agent": f"crewai-mcp-toolbox/{__version__}"}
_MOST_REDIRECTS = 5
_SECRET_FIELDS = ("code", "code_verifier", "refresh_token", "client_secret", "client_assertion")
# The first pattern that is found in an issuer's error says which argument helps.
_REMEDIES = {
    r"invalid_target|AADSTS9010010|AADSTS901002|resource.{0,3} parameter": (
        "Pass OAuth(resource=False) to leave the resource out, or give the one that the issuer expects"
    ),
    r"redirect.ur[il]": "Register the address, and pass it as OAuth(redirect_uri=...)",
    r"scope": "Check OAuth(scope=...)",
    r"client": "Check OAuth(client_id=..., client_secret=...)",
    r"access_denied": "Sign in again and allow the access, or ask the account's administrator",
    r"(login|consent|interaction)_required|parameter": "Check OAuth(authorize_params=...)",
}


class SignInError(Exception):
    """The sign-in cannot go on."""


class Unavailable(Exception):
    """No answer came, or one that says to try later. That is no reason to ask a person."""


class Refused(SignInError):
    """The token endpoint gave no token. ``code`` is OAuth's name for the error."""

    def __init__(self, message: str, code: object) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Tokens:
    access_token: str = field(repr=False)
    refresh_token: str | None = field(repr=False)
    expires_in: float | None
    scope: str | None


@dataclass(frozen=True)
class Client:
    """Who we are to the authorization server."""

    id: str
    secret: str | None = field(default=None, repr=False)
    auth_method: str | None = None


@dataclass(frozen=True)
class Endpoints:
    """Each request has ``seconds`` and ``limit`` bytes of its own, since the caller's clock may be stopped."""

    tls: Callable[[], ssl.SSLContext]
    seconds: float
    limit: int
    redact: Redactor

    async def send(self, request: httpx.Request) -> httpx.Response:
        """Follow a redirect only if it keeps the origin and the method. Raises Unavailable if no whole answer came."""
        request.headers.update(_HEADERS)
        for _ in range(_MOST_REDIRECTS + 1):
            response = await self._fetch(request)
            following = response.next_request
            if following is None or following.method != request.method or origin(following.url) != origin(request.url):
                break
            request = following
        return response

    async def tokens(self, url: str, client: Client, form: Mapping[str, str | None]) -> Tokens:
        """Ask a token endpoint. Raises Unavailable if it is down or busy, and Refused if it gives no token."""
        data, headers = {**form, "client_id": client.id, "client_secret": client.secret}, {}
        if client.auth_method == "client_secret_basic":
            pair = f"{quote(client.id, safe='')}:{quote(data.pop('client_secret') or '', safe='')}"
            headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        elif client.auth_method == "none":
            del data["client_secret"]
        given = {key: value for key, value in data.items() if value}
        response = await self.send(httpx.Request("POST", url, data=given, headers=headers))
        if is_outage(response):
            raise Unavailable(f"{response.url.netloc.decode()} answered HTTP {response.status_code}")
        answer = fields(response)
        if response.is_success and (tokens := _read_tokens(answer)):
            return tokens
        sent = [(key, value) for key, value in given.items() if key in _SECRET_FIELDS]
        why = self.explain(answer, also=[*sent, ("client_secret", client.secret or "")])
        raise Refused(f"Token exchange failed ({response.status_code}){why}", answer.get("error"))

    def explain(self, answer: Mapping[str, Any], remedy: str | None = None, also: Iterable[Secret] = ()) -> str:
        """The end of a message: the issuer's own words for its error, with secrets masked, and what helps."""
        parts = [answer.get(key) for key in ("error", "error_description", "message")]
        words = " ".join(self.redact(": ".join(part for part in parts if part and isinstance(part, str)), also).split())
        fitting = (each for pattern, each in _REMEDIES.items() if re.search(pattern, words, re.IGNORECASE))
        quoted = f": {shorten(words, 400)!r}" if words else ""
        return f"{quoted}. {remedy or next(fitting, 'Check the arguments of OAuth(...)')}"

    async def _fetch(self, request: httpx.Request) -> httpx.Response:
        try:
            return await fetch(request, self.tls(), seconds=self.seconds, limit=self.limit)
        except TimeoutError:
            trouble = f"did not finish its answer within {self.seconds:g} s"
        except TooLarge:
            trouble = f"sent more than {self.limit} bytes"
        except httpx.HTTPError as error:
            trouble = f"could not be asked, {type(error).__name__}"
        raise Unavailable(f"{request.url.netloc.decode()} {trouble}")


def _read_tokens(answer: dict[str, Any]) -> Tokens | None:
    """Take whatever is usable. ``token_type`` is not read: MCP has only bearer tokens, and Slack puts "user" there."""
    if not answer.get("access_token") and isinstance(answer.get("authed_user"), dict):  # Slack's, for a user's token
        answer = answer["authed_user"]
    texts = {key: value for key, value in answer.items() if value and isinstance(value, str)}
    if not re.fullmatch(r"[\x21-\x7e]+", texts.get("access_token", "")):  # it goes into a header
        return None
    lifetime = 0.0
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        lifetime = float(answer.get("expires_in", 0))
    known = 0 < lifetime < 1e10  # some issuers write 0 or -1 for a token that does not expire
    return Tokens(texts["access_token"], texts.get("refresh_token"), lifetime if known else None, texts.get("scope"))


def same_issuer(one: str, other: str) -> bool:
    return one.rstrip("/") == other.rstrip("/")


def origin(url: httpx.URL | str) -> str:
    parsed = httpx.URL(url)
    return f"{parsed.scheme}://{parsed.netloc.decode()}"


def is_outage(response: httpx.Response) -> bool:
    return response.is_server_error or response.status_code == 429


def fields(response: httpx.Response) -> dict[str, Any]:
    """The answer's JSON object or form; empty if it is neither."""
    try:
        body = response.json()
    except (ValueError, RecursionError):
        return dict(parse_qsl(response.text)) if content_type(response) == "application/x-www-form-urlencoded" else {}
    return body if isinstance(body, dict) else {}
