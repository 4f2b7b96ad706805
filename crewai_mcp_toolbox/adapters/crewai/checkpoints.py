"""Lets a checkpoint name a tool's server and view without their secrets or code, and finds those again."""

import hashlib
import json
import re
import weakref
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import httpx

from ...core.catalog import Catalog
from ...exceptions import MCPConnectionError
from ...gateway import Gateway
from ...settings import Program, ServerSpec
from ...settings.auth import OAuth
from ...settings.stored import from_data, to_data
from ...settings.views import Selection, Step
from ...view import MCPView

if TYPE_CHECKING:
    from .tool import MCPTool

_MOST_REMEMBERED = 256
_ROUNDS = 20_000  # of the hash of credentials, which makes it slow to guess a weak password from a checkpoint
# Stored digests depend on this rule. It is narrow, since a `project_key` or an `author` is what tells two views apart.
_CREDENTIAL = re.compile(r"(token|secret|passw(or)?d|passphrase|credentials?|authorization|api.?key)$", re.IGNORECASE)

_clients: "weakref.WeakSet[Gateway]" = weakref.WeakSet()  # those that have had CrewAI tools


def bookmark(view: MCPView) -> dict[str, Any]:
    """Names a view in plain JSON. One that only selects or searches is written out whole."""
    gateway = view.__gateway__()
    _clients.add(gateway.root)
    known, rules = gateway.root.bookmarked, gateway.setup.rules()
    mark: dict[str, Any] = {"rules": _digest(tuple(rules))} if rules else {}
    if all(map(_is_plain, gateway.steps)):
        return {**mark, "steps": to_data(gateway.steps)} if gateway.steps else mark
    known[gateway.id] = gateway.steps
    for oldest in list(known)[:-_MOST_REMEMBERED]:
        known.pop(oldest, None)
    return {**mark, "id": gateway.id, "digest": _digest(gateway.steps)}


def origin(view: MCPView, server: str) -> dict[str, Any]:
    """The fields by which a restored tool knows its server. A tool that has no one server stands for them all."""
    gateway = view.__gateway__()
    digest = credentials(gateway, server, gateway.identity)
    return {"mcp_client": gateway.identity, "mcp_source": _source(gateway, server), "mcp_credentials": digest}


def credentials(gateway: Gateway, server: str | None, salt: str) -> str:
    """A digest of whose the server is. One that the user has named is known by that name, so its keys can change."""
    unnamed = [] if gateway.setup.is_named else _servers(gateway, server)
    rules = [*gateway.setup.rules(), *(r for step in gateway.steps if isinstance(step, Selection) for r in step.tailor)]
    given = [_given_to(spec, gateway.identity) for spec in unnamed] + [rule.pin for rule in rules if unnamed]
    text = json.dumps([repr(gateway.pool_key), given], sort_keys=True, default=_name_of)
    return _stretched(hashlib.sha256(text.encode()).digest(), salt)


def reattach(tool: "MCPTool") -> MCPView:
    """The very client, if it is open; otherwise the one open client with the same server, credentials and view."""
    roots = [root for root in _clients.copy() if root.is_up and _source(root, tool.mcp_server) == tool.mcp_source]
    views = [view for root in roots for view in _views(root, tool.mcp_view, is_origin=root.identity == tool.mcp_client)]
    having = [view for view in views if _has(view.model_source.catalog(), tool.mcp_name)]
    matches = [
        view for view in having if tool.mcp_credentials in (None, credentials(view, tool.mcp_server, tool.mcp_client))
    ]
    matches = [view for view in matches if view.identity == tool.mcp_client][:1] or matches
    if len(matches) == 1:
        return MCPView(matches[0])
    remedy = "Open an MCPToolSet with the same command or URL and the same name, and resume inside its with block."
    if matches:
        remedy = "Several open toolsets or views match it: close the others, or give each toolset its own name=."
    elif having:
        remedy = "The open toolset has other credentials or another pool key. If keys can change, give it a name=."
    elif roots and not views:
        remedy = "It was tailored. Give the same tailor, or make that select() again, just once, before you resume."
    raise MCPConnectionError(
        f"Tool {tool.mcp_name!r} of server {tool.mcp_server!r} was restored from a checkpoint, and has no server. "
        f"Nothing was sent. {remedy}",
        server=tool.mcp_server,
    )


def _views(root: Gateway, mark: Mapping[str, Any], *, is_origin: bool) -> Iterator[Gateway]:
    """The very view, or else those like it. ``is_origin`` says that this client made the bookmark."""
    known = root.bookmarked.copy()
    if "rules" in mark and not is_origin and mark["rules"] != _digest(tuple(root.setup.rules())):
        return
    if "id" not in mark:
        yield root.followed(from_data(mark["steps"]) if "steps" in mark else ())
    elif is_origin and mark["id"] in known:
        yield root.followed(known[mark["id"]])
    else:
        alike = [steps for steps in known.values() if _digest(steps) == mark["digest"]]
        yield from (root.followed(steps) for index, steps in enumerate(alike) if steps not in alike[:index])


def _has(catalog: Catalog, name: str) -> bool:
    return name in catalog.tools or name in catalog.unlisted


def _servers(gateway: Gateway, server: str | None) -> list[ServerSpec]:
    return [spec for spec in gateway.setup.servers if spec.name == server] or list(gateway.setup.servers)


def _source(gateway: Gateway, server: str) -> str:
    return "+".join(spec.fingerprint() for spec in _servers(gateway, server))


def _given_to(spec: ServerSpec, identity: str) -> object:
    """What a function or a class of the user's will give is not known, so only the same client equals it."""
    target = spec.target
    if isinstance(target, Program):
        return identity if target.env_source else [target.args, dict(target.env)]
    auth = target.auth
    if callable(target.headers) or not (auth is None or isinstance(auth, OAuth | httpx.BasicAuth)):
        return identity
    account = (
        [auth.client_id, auth.client_secret, str(auth.token_dir)] if isinstance(auth, OAuth) else auth and vars(auth)
    )
    return [target.url, dict(target.headers), account]


@lru_cache(maxsize=256)
def _stretched(digest: bytes, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", digest, salt.encode(), _ROUNDS).hex()[:32]


def _is_plain(step: Step) -> bool:
    return not (step.tailor or step.middleware) if isinstance(step, Selection) else getattr(step, "embed", None) is None


def _name_of(value: object) -> str:
    return str(getattr(value, "__qualname__", type(value).__name__))


def _digest(settings: tuple[object, ...]) -> str:
    """Functions count by name, and the values of pins with names such as ``token`` not at all."""

    def without_secrets(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: None if _CREDENTIAL.search(key) else without_secrets(item) for key, item in value.items()}
        return list(map(without_secrets, value)) if isinstance(value, tuple | list) else value

    text = json.dumps(without_secrets(to_data(settings)["value"]), sort_keys=True, default=_name_of)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
