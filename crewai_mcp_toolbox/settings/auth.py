"""How the user asks for OAuth. The flow itself is in ``transports.oauth``."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ..exceptions import MCPConfigError
from ..helpers.text import short_repr
from .config import check_seconds

_LOOPBACK = re.compile(r"http://(localhost|127\.0\.0\.1):(?P<port>[1-9]\d{0,4})(/[^\s#]*)?")
_TEXTS = ("client_id", "client_secret", "signing_algorithm", "client_metadata_url", "issuer", "redirect_uri")
_OWN_PARAMS = ("response_type", "response_mode", "state", "code_challenge", "code_challenge_method")
_ARGUMENT_PARAMS = ("client_id", "redirect_uri", "scope", "resource")


@dataclass(frozen=True, kw_only=True)
class OAuth:
    """Sign in to a remote server. With no arguments: register a client and open the browser.

    docs/oauth.md explains each argument.

    Raises:
        MCPConfigError: An argument has a wrong value, or lacks one that goes with it.
    """

    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"
    client_id: str | None = None
    client_secret: str | None = field(default=None, repr=False)
    private_key: str | None = field(default=None, repr=False)
    signing_algorithm: str = "RS256"
    client_metadata_url: str | None = None
    issuer: str | None = None
    scope: str | None = None
    resource: str | bool = True
    authorize_params: Mapping[str, str] | None = field(default=None, repr=False, hash=False)
    redirect_port: int = 0
    redirect_uri: str | None = None
    on_url: Callable[[str], object] | None = field(default=None, repr=False)
    timeout: float = 300
    token_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_seconds("OAuth timeout", self.timeout)
        for key in _TEXTS:
            if not isinstance(getattr(self, key), str | None):
                raise MCPConfigError(f"OAuth {key} must be a string, not {type(getattr(self, key)).__name__}.")
        if self.grant not in ("authorization_code", "client_credentials"):
            raise MCPConfigError(
                f"OAuth grant is 'authorization_code' or 'client_credentials', not {short_repr(self.grant)}."
            )
        if (self.client_secret or self.private_key) and not self.client_id:
            raise MCPConfigError("OAuth needs the client_id that goes with client_secret or private_key.")
        if self.grant == "client_credentials" and not (self.client_secret or self.private_key):
            raise MCPConfigError("The client_credentials grant needs client_id, and client_secret or private_key.")
        if self.private_key and self.grant != "client_credentials":
            raise MCPConfigError("OAuth private_key works only with grant='client_credentials'.")
        if type(self.redirect_port) is not int or not 0 <= self.redirect_port <= 65535:
            raise MCPConfigError(
                f"OAuth redirect_port must be a port, or 0 for any; got {short_repr(self.redirect_port)}."
            )
        if self.redirect_uri is not None and not _is_loopback(self.redirect_uri):
            raise MCPConfigError("OAuth redirect_uri must be on this machine, as in http://localhost:8080/callback.")
        if self.client_metadata_url is not None and not re.match(r"(?i)https://[^/]+/.", self.client_metadata_url):
            raise MCPConfigError("OAuth client_metadata_url must be an https:// URL with a path.")
        if self.scope is not None and not isinstance(self.scope, str):
            raise MCPConfigError("OAuth scope must be one string, with spaces between the scopes.")
        if not isinstance(self.resource, str | bool) or self.resource == "":
            raise MCPConfigError("OAuth resource must be the value to send, or False to send none.")
        if self.authorize_params is not None:
            object.__setattr__(self, "authorize_params", _checked_params(self.authorize_params))


def _checked_params(params: object) -> dict[str, str]:
    if not isinstance(params, Mapping) or not all(isinstance(each, str) for pair in params.items() for each in pair):
        raise MCPConfigError('OAuth authorize_params must be a dict of strings, such as {"access_type": "offline"}.')
    for name in params:
        if name in _ARGUMENT_PARAMS:
            raise MCPConfigError(f"OAuth authorize_params cannot hold {name!r}. Pass OAuth({name}=...).")
        if name in _OWN_PARAMS:
            raise MCPConfigError(f"OAuth authorize_params cannot hold {name!r}, which the sign-in sets. Remove it.")
    return dict(params)


def _is_loopback(uri: str) -> bool:
    return (found := _LOOPBACK.fullmatch(uri)) is not None and int(found["port"]) <= 65535
