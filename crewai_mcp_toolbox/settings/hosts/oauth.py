"""An entry's OAuth settings: ours, which are the arguments of ``OAuth``, and other hosts' spellings of them."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from ...exceptions import MCPConfigError
from ...helpers.log import alert
from ..auth import OAuth
from ..documents import plain, refuse_misspelt, section, switch
from .variables import Variables

_OURS = [field.name for field in fields(OAuth) if field.name != "on_url"]
_SPELLINGS = {name.replace("_", ""): name for name in (*_OURS, "callback_port")} | {"scopes": "scope"}
_OTHERS = ("authorizationUrl", "tokenUrl", "authServerMetadataUrl", "tokenParamName", "audiences")
_NO_CLIENT: dict[str, Any] = {"grant": "authorization_code", "client_secret": None, "private_key": None}


def read_oauth(server: str, entry: Mapping[str, Any], variables: Variables, shared: object) -> OAuth | None:
    """``shared`` is the ``auth`` given in code. The entry adds to an ``OAuth``, and gives way to any other."""
    given = _given(entry)
    if given is None or not isinstance(shared, OAuth | None):
        return None
    arguments: dict[str, Any] = {}
    for key, value in given.items():
        if (ours := _SPELLINGS.get(key.lower().replace("_", ""))) is None:
            if key not in _OTHERS:
                refuse_misspelt(key, _OURS, "oauth.")
            alert("oauth.{key} of server {server!r} is not supported, and is ignored", key=key, server=server)
        elif value not in (None, "", []):
            arguments[ours] = (variables.path if ours == "token_dir" else variables.expand)(value, f"oauth.{key}")
    if isinstance(arguments.get("scope"), list):
        arguments["scope"] = " ".join(map(str, arguments["scope"]))
    if port := arguments.pop("callback_port", None):  # Claude Code's, whose clients are registered for this address
        arguments.setdefault("redirect_uri", f"http://localhost:{port}/callback")
    owners = ("client_id", "issuer") if shared and shared.issuer else ("client_id",)
    if shared and any(arguments[key] != getattr(shared, key) for key in owners if key in arguments):
        arguments = _NO_CLIENT | arguments  # the secret given in code belongs to another client or issuer
    return replace(shared or OAuth(), **arguments)


def _given(entry: Mapping[str, Any]) -> dict[str, Any] | None:
    scopes = entry.get("scopes") or entry.get("oauthScopes")  # Codex's, Kiro's
    oauth = entry.get("oauth")
    if oauth is None and "CLIENT_ID" in section(entry, "auth"):  # Cursor's
        oauth = entry["auth"]
    if not isinstance(oauth, dict | bool | None):
        raise MCPConfigError("oauth must be true, false or an object of OAuth's arguments.")
    if oauth is False or (oauth is None and not scopes) or not switch(section(oauth), "enabled", True):
        return None
    return {"scope": scopes} | {key: plain(value) for key, value in section(oauth).items() if key != "enabled"}
