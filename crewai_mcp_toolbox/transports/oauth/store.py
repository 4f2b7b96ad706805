"""Tokens on disk, and the issuer that each client secret belongs to. The files are versioned and owner-only."""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

import filelock
import httpx
import platformdirs
from pydantic import BaseModel, ConfigDict, Field

from ...helpers.log import log
from ...settings.auth import OAuth
from .issuer import SignInError, Unavailable, same_issuer

_EARLY = 0.1  # the share of a token's life that we give up, so that none expires on its way


class Grant(BaseModel):
    """The file format. A change to it needs a new version, and a migration from this one."""

    model_config = ConfigDict(hide_input_in_errors=True)

    version: Literal[1]
    issuer: str
    token_endpoint: str
    resource: str | None = None
    client_id: str
    client_secret: str | None = Field(default=None, repr=False)  # only one that a registration gave us
    auth_method: str | None = None
    access_token: str = Field(repr=False, pattern=r"^[\x21-\x7e]+$")
    refresh_token: str | None = Field(default=None, repr=False)
    expires_at: float | None = None
    scope: str | None = None

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at < time.time()


class _Record(BaseModel):
    """A file that holds one fact, which its name tells."""

    version: Literal[1] = 1
    value: str


class TokenStore:
    """The files of one account at one server, which several processes may share.

    Entries with one URL have an account each, by their names. The first of them takes the URL's own files, which a
    client with no name of its own uses too, and which were the only ones before 0.3.0.
    """

    def __init__(self, settings: OAuth, url: str, name: str) -> None:
        default = platformdirs.user_data_path("crewai-mcp-toolbox", appauthor=False) / "tokens"
        self._folder = Path(settings.token_dir).expanduser() if settings.token_dir else default
        self._server = _digest(url, settings.grant, settings.client_id or "", settings.scope or "")
        self._settings = settings
        self._name = None if name == httpx.URL(url).host else name
        self._seen: Grant | None = None  # the file as we last read or wrote it

    def load(self) -> Grant | None:
        """The latest grant for the server. Its tokens go only to that server and to their own issuer."""
        with contextlib.suppress(OSError):
            for path in sorted(self._files(self._account()), key=os.path.getmtime, reverse=True):
                try:
                    grant = Grant.model_validate_json(path.read_bytes())
                except ValueError:
                    log.warning("A token file is corrupt or of a later version; signing in again", file=str(path))
                    continue
                if self._settings.issuer is None or same_issuer(self._settings.issuer, grant.issuer):
                    self._seen = grant.model_copy()
                    return grant
        return None

    def changed(self) -> Grant | None:
        """The grant that someone else has saved since we last looked."""
        before, grant = self._seen, self.load()
        return grant if grant != before else None

    def save(self, grant: Grant) -> None:
        try:
            self._write(f"{self._account(saving=True)}-{_digest(grant.issuer)}.json", grant, replace=True)
            self._seen = grant.model_copy()
        except OSError as error:
            log.warning("Tokens could not be saved; set token_dir", folder=str(self._folder), error=error.strerror)

    def bind_secret(self, issuer: str) -> None:
        """Tie the user's client secret or key to the first issuer that gets it. Raises SignInError for any other.

        The MCP server says who its issuer is, so without this it could have the secret sent anywhere.
        """
        settings = self._settings
        if not (secret := settings.client_secret or settings.private_key):
            return
        name, first = f"{_digest(settings.client_id or '', secret)}.issuer", self._seen.issuer if self._seen else None
        if settings.issuer is not None:  # discovery has held the server to it
            with contextlib.suppress(OSError):
                self._write(name, _Record(value=issuer), replace=True)
            return
        with contextlib.suppress(OSError, ValueError):
            first = self._record(name, first or issuer)
        if first is None:
            raise SignInError(
                f"{self._folder / name} cannot record which issuer gets the client's secret. "
                "Name the issuer with OAuth(issuer=...), or set token_dir to a folder that can be written"
            )
        if not same_issuer(first, issuer):
            raise SignInError(
                f"it names the issuer {issuer}, but the client's secret belongs to {first} and was not sent. "
                "If you trust the new one, name it with OAuth(issuer=...)"
            )

    def forget(self) -> bool:
        """Delete the account's tokens, and say whether there were any. Raises OSError."""
        paths = self._files(self._account())
        for path in paths:
            path.unlink(missing_ok=True)
        return bool(paths)

    @contextlib.asynccontextmanager
    async def locked(self, seconds: float) -> AsyncIterator[None]:
        """Keep other processes from refreshing. Raises Unavailable if one of them holds the lock for ``seconds``."""
        path = self._folder / f"{self._server}.lock"
        async with contextlib.AsyncExitStack() as held:
            try:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                await held.enter_async_context(filelock.AsyncFileLock(path, seconds, 0o600, run_in_executor=False))
            except filelock.Timeout:
                raise Unavailable(f"another process has been refreshing it for {seconds:g} s") from None
            except (OSError, NotImplementedError) as error:  # the folder is read-only, or has no locks
                log.debug("The token file is used without a lock", error=type(error).__name__)
            yield

    def _files(self, account: str) -> list[Path]:
        return list(self._folder.glob(f"{account}-*.json"))

    def _account(self, *, saving: bool = False) -> str:
        """What the names of this account's token files begin with."""
        if self._name is None:
            return self._server
        own, has_tokens = _digest(self._server, self._name), bool(self._files(self._server))
        if self._files(own) or not (has_tokens or saving):
            return own
        try:
            is_first = self._record(f"{self._server}.owner", self._name) == self._name
        except (OSError, ValueError) as error:
            is_first = has_tokens and isinstance(error, OSError)  # tokens in a read-only folder must go on working
        return self._server if is_first else own

    def _record(self, name: str, value: str) -> str:
        """Store the value unless someone has stored one before, and return the one that holds."""
        if not (self._folder / name).exists():
            with contextlib.suppress(FileExistsError):
                self._write(name, _Record(value=value), replace=False)
        return _Record.model_validate_json((self._folder / name).read_bytes()).value

    def _write(self, name: str, content: BaseModel, *, replace: bool) -> None:
        """The file appears whole or not at all."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=self._folder, suffix=".tmp")  # owner-only from the start
        try:
            with open(descriptor, "wb") as file:
                file.write(content.model_dump_json(indent=2).encode())
                file.flush()
                os.fsync(descriptor)
            (os.replace if replace else os.link)(temporary, self._folder / name)
        finally:
            Path(temporary).unlink(missing_ok=True)


def expiry(lifetime: float | None) -> float | None:
    return None if lifetime is None else time.time() + lifetime - min(30, lifetime * _EARLY)


def _digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:24]
