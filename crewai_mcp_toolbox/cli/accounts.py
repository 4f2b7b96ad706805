"""``login`` and ``logout``, and the use of their tokens by the other commands."""

import webbrowser
from dataclasses import replace
from functools import partial

import httpx

from ..client import client_of
from ..exceptions import MCPConfigError
from ..settings import Remote, ServerSpec, Setup
from ..settings.auth import OAuth
from ..transports.oauth import SignInError, TokenStore
from .output import Output


def with_stored_token(spec: ServerSpec) -> ServerSpec:
    """A URL with no credentials of its own uses the token that ``login`` saved. Only ``login`` opens a browser."""
    remote = spec.target
    if not isinstance(remote, Remote) or remote.auth is not None or _has_credentials(remote):
        return spec
    oauth = OAuth(on_url=_ended)
    return (
        replace(spec, target=replace(remote, auth=oauth)) if TokenStore(oauth, remote.url, spec.name).load() else spec
    )


def login(setup: Setup, output: Output) -> bool:
    """Sign in to the setup's one server, unless its token still works. False if it does not ask."""
    (spec,) = setup.servers
    remote, oauth = _account(spec)
    if remote.auth is None and _has_credentials(remote):
        output.note(f"{spec.name} is given credentials of its own, and those are used. Remove them to sign in.")
        return False
    target = replace(remote, auth=replace(oauth, on_url=partial(_show, output, spec.name)))
    with client_of(replace(setup, tailor=(), servers=(replace(spec, target=target, required=True, replicas=1),))):
        pass
    signed_in = TokenStore(oauth, remote.url, spec.name).load() is not None
    output.note(f"Signed in to {spec.name}." if signed_in else f"No token was saved for {spec.name}.", "")
    return signed_in


def logout(setup: Setup, output: Output) -> bool:
    """Delete the tokens of the setup's one server. Always False: it is not signed in."""
    (spec,) = setup.servers
    remote, oauth = _account(spec)
    try:
        had = TokenStore(oauth, remote.url, spec.name).forget()
    except OSError as error:
        raise MCPConfigError(f"{error.filename} cannot be deleted ({error.strerror}). Delete it by hand.") from None
    output.note(f"Signed out of {spec.name}." if had else f"There is no token for {spec.name}.", "")
    return False


def _account(spec: ServerSpec) -> tuple[Remote, OAuth]:
    if not isinstance(remote := spec.target, Remote):
        raise MCPConfigError(f"Server {spec.name!r} is a command, and has no sign-in. Pass its key with --env.")
    return remote, remote.auth if isinstance(remote.auth, OAuth) else OAuth()


def _has_credentials(remote: Remote) -> bool:
    named = () if callable(remote.headers) else map(str.lower, remote.headers)
    return "authorization" in named or bool(httpx.URL(remote.url).userinfo)


def _ended(url: str) -> None:
    raise SignInError("the saved sign-in has ended")


def _show(output: Output, server: str, url: str) -> None:
    output.note(f"Sign in to {server} in the browser, or open this address:", "")
    output.note(url, "", whole=True)
    webbrowser.open(url)
