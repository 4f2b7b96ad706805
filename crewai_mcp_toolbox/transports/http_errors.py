"""HTTP failures in plain words, with the server's own words where it gave any."""

import contextlib
import errno
import json
import os
import socket
import ssl
from collections.abc import Iterable, Iterator

import httpx

from ..exceptions import MCPConnectionError
from ..helpers.redaction import Redactor, Secret, safe_url
from ..helpers.text import shorten
from ..outcomes import UNSENT_HEADER
from . import framing
from .bodies import content_type

NEVER_CONNECTED = (httpx.ConnectError, httpx.ProxyError)
SHORTAGE = "This process has no free file descriptor. Close some, or raise its limit (ulimit -n)."

_MOST_WORDS, _MOST_READ = 1000, 1 << 16  # characters
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS)
_REMEDIES = {
    401: "Check the token in headers, or sign in with OAuth.",
    403: "The credentials lack permission; check their scopes.",
    404: "Check the URL's path; it usually ends in /mcp or /sse.",
    405: "Check the URL's path, and transport.",
    407: "Check the proxy's credentials.",
    413: "Send smaller arguments.",
    422: "Check the arguments.",
    429: "Wait, then call less often.",
}


class UnusableProxy(httpx.ProxyError):
    """Its text is ours and says what to change. It never holds the variable's value, which may have a password."""


class Failures:
    """Makes the errors of one server."""

    def __init__(self, name: str, url: str, redact: Redactor) -> None:
        self._name = name
        self._where = f"Server {name!r} ({safe_url(url)})"
        self.masked = redact

    def error(self, what: str, remedy: str, *, sent: bool, status_code: int | None = None) -> MCPConnectionError:
        outcome = "The request was sent and is not repeated." if sent else "The request did not run."
        message = f"{self._where} {self.masked(what)}. {outcome} {remedy}"
        return MCPConnectionError(message, server=self._name, sent=sent, status_code=status_code)

    def unexpected(
        self,
        response: httpx.Response,
        body: bytes,
        secrets: Iterable[Secret] = (),
        *,
        refused: bool = False,
        remedy: str | None = None,
    ) -> MCPConnectionError:
        """For a response that is no reply. ``refused`` says that the request did not run, whatever the status."""
        code = response.status_code
        what = f"answered HTTP {code} {httpx.codes.get_reason_phrase(code)}".rstrip()
        remedy = remedy or _REMEDIES.get(code, "Check the server's logs, and try again later.")
        if response.next_request is not None:
            what += f", a redirect to {safe_url(str(response.next_request.url))}"
            remedy = "It is not followed, so that credentials stay put. Use that URL if you trust it."
        elif response.is_success:
            what += f" with {content_type(response) or 'no content'} where an MCP message was due"
            remedy = "Check that the URL is the MCP endpoint, and not a web or sign-in page."
        elif (wait := response.headers.get("retry-after", "")).isdecimal():
            what += f", and asks for {wait} s of rest"
        if response.next_request is None and (said := _own_words(response, body).strip()):
            what += f", and {self.quoted(said, secrets)}"
        refused = refused or UNSENT_HEADER in response.headers
        return self.error(what, remedy, sent=not refused and code not in (401, 403, 407), status_code=code)

    def quoted(self, said: str, secrets: Iterable[Secret]) -> str:
        """The server's words on one line, masked before they are cut so that no half of a secret shows."""
        words = " ".join(self.masked(said[:_MOST_READ], secrets).split())
        return f"it said: {shorten(words, _MOST_WORDS).removesuffix('.')}"

    def broken(self, failure: Exception, *, sent: bool) -> MCPConnectionError:
        """For a request that raised. Only the system's words and ours are quoted: others' may hold a URL or a token."""
        if isinstance(failure, MCPConnectionError):
            return failure
        if isinstance(failure, UnusableProxy):
            return self.error("could not be reached", str(failure), sent=False)
        if isinstance(failure, httpx.DecodingError):
            return self.error("sent a body that cannot be unpacked", "Turn its compression off.", sent=sent)
        if not sent and is_shortage(failure):
            return self.error("could not be asked", SHORTAGE, sent=False)
        words = type(failure).__name__
        for cause in causes(failure):
            if isinstance(cause, ssl.SSLCertVerificationError):
                what = f"has a certificate that cannot be trusted ({cause.verify_message})"
                return self.error(what, "Pass the file of its certificate authority as verify.", sent=False)
            if isinstance(cause, OSError) and cause.errno:
                # asyncio puts "Connect call failed" in place of the cause. On Windows the errno says nothing.
                reworded = isinstance(cause, ConnectionError) and os.name != "nt"
                words = os.strerror(cause.errno) if reworded else str(cause.strerror)
        if isinstance(failure, NEVER_CONNECTED) or (isinstance(failure, httpx.TransportError) and not sent):
            remedy = "Check that it is running, and check the URL and any proxy."
            return self.error(f"could not be reached ({words})", remedy, sent=False)
        if isinstance(failure, httpx.TransportError):
            return self.cut(words)
        return self.error(f"could not be asked ({words})", "Check the auth that was given, and any proxy.", sent=sent)

    def cut(self, words: str) -> MCPConnectionError:
        error = self.error("cut the stream before it answered", "Check its effect before you try again.", sent=True)
        return MCPConnectionError(f"MCP server connection lost: {words}. {error}", server=self._name, sent=True)


def is_shortage(failure: BaseException) -> bool:
    """Whether it was this process that had no descriptor, which says nothing of the server."""
    for cause in causes(failure):
        if isinstance(cause, socket.gaierror):  # the resolver does not tell why it failed
            try:
                socket.socket().close()
            except OSError as error:
                return error.errno in _OUT_OF_DESCRIPTORS
        elif isinstance(cause, OSError) and cause.errno in _OUT_OF_DESCRIPTORS:
            return True
    return False


def causes(failure: BaseException | None) -> Iterator[BaseException]:
    while failure is not None:
        yield failure
        failure = next(iter(getattr(failure, "exceptions", ())), None) or failure.__cause__ or failure.__context__


def _own_words(response: httpx.Response, body: bytes) -> str:
    """What a JSON or text body says. A web page is left out, since a gateway's page may echo the whole request."""
    with contextlib.suppress(ValueError):
        said = framing.decode(body)
        if error := framing.error_in(said):
            data = "" if error.get("data") is None else json.dumps(error["data"], ensure_ascii=False)
            return f"{error['message']} {data}"
        return json.dumps(said, ensure_ascii=False) if said else ""
    kind = content_type(response)
    is_text = kind.startswith("text/") or kind.endswith(("json", "xml"))
    if is_text and "html" not in kind and b"<html" not in body[:512].lower():
        return body.decode(response.encoding or "utf-8", errors="replace")
    return _challenge(response)


def _challenge(response: httpx.Response) -> str:
    """A refused token is often explained in this header alone."""
    return str(response.headers.get("www-authenticate", "")).partition('error_description="')[2].partition('"')[0]
