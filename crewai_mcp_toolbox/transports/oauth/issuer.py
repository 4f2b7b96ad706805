"""The authorization server, or issuer: how it is found, and the requests that we send it.

The models are ours because the SDK's add a slash to a bare origin, which then no longer equals the server's own name,
and because they demand an authorization endpoint.
"""

import base64
import contextlib
import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar
from urllib.parse import parse_qsl, quote

import httpx
from mcp.client.auth import utils as sdk
from mcp.shared.auth import OAuthToken
from mcp.shared.auth_utils import check_resource_allowed
from pydantic import AfterValidator, AnyHttpUrl, BaseModel, Field, ValidationError

from ...version import __version__
from ..bodies import content_type
from ..http import TooLarge, fetch

Model = TypeVar("Model", bound=BaseModel)

# Some token endpoints answer with a form unless asked for JSON, and firewalls refuse a request with no User-Agent.
_HEADERS = {"accept": "application/json", "user-agent": f"crewai-mcp-toolbox/{__version__}"}
_DISCOVERY_HEADERS = {"mcp-protocol-version": "2025-11-25"}  # revision 2025-03-26 asks for one
_MOST_REDIRECTS = 5


class SignInError(Exception):
    """The sign-in cannot go on, or the token endpoint gave no token."""


class Unavailable(Exception):
    """No answer came, or one that says to try later. That is no reason to ask a person."""


def _normal(url: str) -> str:
    return str(AnyHttpUrl(url))


def _checked(url: str) -> str:
    _normal(url)
    return url


Address = Annotated[str, AfterValidator(_checked)]


class ResourceMetadata(BaseModel):
    """RFC 9728."""

    resource: Address
    authorization_servers: list[Address] = Field(min_length=1)
    scopes_supported: list[str] | None = None


class IssuerMetadata(BaseModel):
    """RFC 8414."""

    issuer: Address
    token_endpoint: Address
    authorization_endpoint: Address | None = None
    registration_endpoint: Address | None = None
    scopes_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    client_id_metadata_document_supported: bool | None = None
    authorization_response_iss_parameter_supported: bool | None = None


@dataclass(frozen=True)
class Discovered:
    issuer: str  # as a token file names it
    metadata: IssuerMetadata
    resource: str
    scope: str | None  # what the servers suggest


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

    async def tokens(self, url: str, client: Client, form: Mapping[str, str | None]) -> OAuthToken:
        """Ask a token endpoint. Raises Unavailable if it is down or busy, and SignInError if it gives no token."""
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
        try:
            return OAuthToken.model_validate(fields(response) if response.is_success else {})
        except ValueError:
            raise SignInError(f"Token exchange failed {status(response)}. Check the arguments of OAuth(...)") from None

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


async def discover(endpoints: Endpoints, url: str, refusal: httpx.Response, wanted_issuer: str | None) -> Discovered:
    """Find the issuer of the server that refused a request to ``url``. Raises SignInError or Unavailable."""
    places = sdk.build_protected_resource_metadata_discovery_urls(
        sdk.extract_field_from_www_auth(refusal, "resource_metadata"), url
    )
    protected = await _first(endpoints, places, ResourceMetadata)
    if protected and not check_resource_allowed(url, _normal(protected.resource)):
        raise SignInError("its metadata describes another resource than this URL. Check the URL")
    named = [_normal(each) for each in protected.authorization_servers] if protected else [origin(url)]
    issuer = next((each for each in named if wanted_issuer is None or same_issuer(each, wanted_issuer)), None)
    if issuer is None:
        raise SignInError("it names another authorization server than OAuth(issuer=...). Check which is right")
    places = sdk.build_oauth_authorization_server_metadata_discovery_urls(issuer if protected else None, url)
    metadata = await _first(endpoints, places, IssuerMetadata) or IssuerMetadata(  # the paths of revision 2025-03-26
        issuer=issuer, token_endpoint=f"{origin(issuer)}/token", authorization_endpoint=f"{origin(issuer)}/authorize"
    )
    own_name = _normal(metadata.issuer)
    # A 2025-03-26 server, which has no resource metadata, may name an issuer below its own origin.
    if not same_issuer(own_name, issuer) and (protected or not own_name.startswith(f"{issuer}/")):
        raise SignInError("its authorization server's metadata names another issuer. Tell the server's owner")
    supported = protected.scopes_supported if protected else None
    scopes = metadata.scopes_supported if supported is None else supported
    scope = sdk.extract_field_from_www_auth(refusal, "scope") or " ".join(scopes or ())
    return Discovered(issuer, metadata, protected.resource if protected else url, scope or None)


async def _first(endpoints: Endpoints, places: list[str], model: type[Model]) -> Model | None:
    outage = None
    for place in places:
        response = await endpoints.send(httpx.Request("GET", place, headers=_DISCOVERY_HEADERS))
        if is_outage(response):
            outage = Unavailable(f"{response.url.netloc.decode()} answered HTTP {response.status_code}")
        elif response.status_code == 200:
            with contextlib.suppress(ValidationError):
                return model.model_validate(fields(response))
    if outage is not None:  # there may well be metadata, so we must not fall back on guesses
        raise outage
    return None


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


def status(response: httpx.Response) -> str:
    """The status and OAuth's error code. The rest of a body may quote a secret."""
    code = str(fields(response).get("error", ""))
    return f"({response.status_code})" + (f" ({code})" if re.fullmatch(r"[a-z_]{1,60}", code) else "")
