"""Shows each message on the logger ``crewai_mcp_toolbox.wire``, with secrets masked."""

import re
from logging import DEBUG
from typing import TYPE_CHECKING, Any

from ..helpers.log import wire_logger
from ..helpers.redaction import Redactor, secrets_in
from . import framing

if TYPE_CHECKING:
    from .base import Exchange

_MOST_SHOWN = 20_000  # characters of a message
_MOST_MASKED = 5 * _MOST_SHOWN  # more than is shown, so that the cut leaves no half of a secret
_NO_SECRETS = ("progressToken", "traceparent")  # though one is named like a secret, and one looks like a key
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class Wire:
    def __init__(self, server: str, redact: Redactor) -> None:
        self._server, self._redact = server, redact
        self._from_calls = Redactor()  # what arguments, answers and a call's own headers held; replies may quote it

    def encode(self, message: dict[str, Any], exchange: "Exchange | None" = None) -> bytes:
        """The bytes of a message that is about to be sent."""
        data = framing.encode(message)
        if wire_logger.isEnabledFor(DEBUG):
            params = message.get("params") or {}
            meta = {key: value for key, value in params.get("_meta", {}).items() if key not in _NO_SECRETS}
            given = {**params, "_meta": meta, "result": message.get("result"), "headers": exchange and exchange.headers}
            self._from_calls.learn([*secrets_in(given), *(exchange.secrets if exchange else ())])
            self._show("->", data)
        return data

    def received(self, data: bytes, status: int | None = None) -> None:
        """``status`` is that of an HTTP response that is not an ordinary reply."""
        if wire_logger.isEnabledFor(DEBUG):
            self._show("<-" if status is None else f"<- HTTP {status}", data)

    def _show(self, direction: str, data: bytes) -> None:
        text = self._from_calls(self._redact(data[:_MOST_MASKED].decode(errors="replace").rstrip()))
        if len(data) > _MOST_MASKED or len(text) > _MOST_SHOWN:
            text = f"{text[:_MOST_SHOWN]}... ({len(data)} bytes in all)"
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)  # a server must not steer the terminal
        wire_logger.debug("%s %s %s", self._server, direction, text)
