"""Finds a protected server's authorization server, or issuer, and that one's endpoints.

The models are ours because the SDK's add a slash to a bare origin, which then no longer equals the server's own name,
and because they demand an authorization endpoint.
"""

import contextlib
from dataclasses import dataclass
from typing import Annotated, TypeVar

import httpx
from mcp.client.auth import utils as sdk
from mcp.shared.auth_utils import check_resource_allowed
from pydantic import AfterValidator, AnyHttpUrl, BaseModel, Field, ValidationError

from ...helpers.text import shorten
from ...settings.auth import OAuth
from .issuer import Endpoints, SignInError, Unavailable, fields, is_outage, origin, same_issuer

Model = TypeVar("Model", bound=BaseModel)

_HEADERS = {"mcp-protocol-version": "2025-11-25"}  # revision 2025-03-26 asks for one
_MOST_ISSUERS = 5  # of those that a server lists, how many are asked for their name


def _normal(url: str) -> str:
    return str(AnyHttpUrl(url))


def _checked(url: str) -> str:
    _normal(url)
    return url


Address = Annotated[str, AfterValidator(_checked)]


class ResourceMetadata(BaseModel):
    """RFC 9728."""

    resource: str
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


async def discover(endpoints: Endpoints, url: str, refusal: httpx.Response, settings: OAuth) -> Discovered:
    """Find the issuer of the server that refused a request to ``url``. Raises SignInError or Unavailable."""
    places = sdk.build_protected_resource_metadata_discovery_urls(
        sdk.extract_field_from_www_auth(refusal, "resource_metadata"), url
    )
    protected = await _first(endpoints, places, ResourceMetadata)
    if protected and protected.resource != settings.resource and not _covers(protected.resource, url):
        raise SignInError(
            f"its metadata describes another resource than this URL, {shorten(protected.resource, 200)!r}. "
            "Check the URL. If that is this server's name at its issuer, pass it as OAuth(resource=...)"
        )
    named, wanted = protected.authorization_servers if protected else [origin(url)], settings.issuer
    chosen = [each for each in named if wanted is None or same_issuer(_normal(each), wanted)][:1]
    for issuer in chosen or named[:_MOST_ISSUERS]:
        metadata = await _metadata_of(endpoints, issuer, url if protected is None else None)
        if chosen:
            issuer = _normal(issuer) if protected else issuer
            _check_own_name(issuer, metadata, may_be_below=protected is None)
        elif _may_go_by(str(wanted), issuer, metadata, settings):
            issuer = str(wanted)
        else:
            continue
        supported = protected.scopes_supported if protected else None
        scopes = metadata.scopes_supported if supported is None else supported
        scope = sdk.extract_field_from_www_auth(refusal, "scope") or " ".join(scopes or ())
        return Discovered(issuer, metadata, protected.resource if protected else url, scope or None)
    raise SignInError(
        f"it names another authorization server than OAuth(issuer=...), {shorten(named[0], 200)!r}. "
        "Check which is right"
    )


def _covers(resource: str, url: str) -> bool:
    with contextlib.suppress(ValueError):
        return check_resource_allowed(url, _normal(resource))
    return False


def _check_own_name(issuer: str, metadata: IssuerMetadata, *, may_be_below: bool) -> None:
    """A server of revision 2025-03-26, which has no resource metadata, may name an issuer below its own origin."""
    own_name = _normal(metadata.issuer)
    if not same_issuer(own_name, issuer) and not (may_be_below and own_name.startswith(f"{issuer}/")):
        raise SignInError(
            "its authorization server's metadata names another issuer. "
            f"If you trust that one, pass OAuth(issuer={shorten(metadata.issuer, 200)!r})"
        )


def _may_go_by(name: str, issuer: str, metadata: IssuerMetadata, settings: OAuth) -> bool:
    """Whether an issuer that the server lists under another address is the one that the user named.

    Anyone can declare any name. So the user's own client is used only if the declaration comes from the named host, or
    if the token endpoint, which gets the code and the secret, is on that host.
    """
    if not same_issuer(metadata.issuer, name):
        return False
    is_own_client = settings.client_id or settings.client_metadata_url
    return not is_own_client or origin(name) in (origin(issuer), origin(metadata.token_endpoint))


async def _metadata_of(endpoints: Endpoints, issuer: str, old_server: str | None) -> IssuerMetadata:
    """``old_server`` is the URL of a server with no resource metadata. Revision 2025-03-26 gives the default paths."""
    places = sdk.build_oauth_authorization_server_metadata_discovery_urls(
        None if old_server else _normal(issuer), old_server or issuer
    )
    return await _first(endpoints, places, IssuerMetadata) or IssuerMetadata(
        issuer=issuer, token_endpoint=f"{origin(issuer)}/token", authorization_endpoint=f"{origin(issuer)}/authorize"
    )


async def _first(endpoints: Endpoints, places: list[str], model: type[Model]) -> Model | None:
    outage = None
    for place in places:
        response = await endpoints.send(httpx.Request("GET", place, headers=_HEADERS))
        if is_outage(response):
            outage = Unavailable(f"{response.url.netloc.decode()} answered HTTP {response.status_code}")
        elif response.status_code == 200:
            with contextlib.suppress(ValidationError):
                return model.model_validate(fields(response))
    if outage is not None:  # there may well be metadata, so we must not fall back on guesses
        raise outage
    return None
