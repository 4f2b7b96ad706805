"""structlog onto the stdlib logger, with nothing configured globally and no handler run on the worker's loop."""

import contextlib
import contextvars
import logging
import os
import warnings
from collections.abc import MutableMapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import structlog

from .threads import SerialQueue, on_worker

Logger = structlog.stdlib.BoundLogger

_logger = logging.getLogger("crewai_mcp_toolbox")
_logger.addHandler(logging.NullHandler())
wire_logger = _logger.getChild("wire")
# It shows users' data, so DEBUG on a parent must not turn it on.
wire_logger.setLevel(wire_logger.level or logging.INFO)
_records = SerialQueue()


def _render(_: object, __: str, fields: MutableMapping[str, Any]) -> dict[str, Any]:
    """One readable line, with the same fields in ``record.mcp`` for JSON formatters.

    A field that the event names in braces is written there, and the others follow it.
    """
    event = fields.pop("event")
    rest = [
        f"{key}={value!r}" for key, value in fields.items() if f"{{{key}}}" not in event and f"{{{key}!" not in event
    ]
    words = event.format_map(fields) if len(rest) < len(fields) else event
    return {"msg": " ".join([words, *rest]), "extra": {"mcp": fields}}


log = Logger(_logger, [structlog.stdlib.filter_by_level, _render], {})


def alert(event: str, /, **fields: Any) -> None:
    """A warning that the user must act on. With logging unconfigured it is a Python warning, so that it shows."""
    log.warning(event, **fields)
    if all(isinstance(handler, logging.NullHandler) for handler in [*_logger.handlers, *logging.root.handlers]):
        show = partial(_warn, _render(None, "", {"event": event, **fields})["msg"])
        _records.post(show) if on_worker() else show()


def flush() -> Future[None]:
    """Done once all that workers have logged has been handled."""
    return _records.flush()


def _warn(message: str) -> None:
    with contextlib.suppress(UserWarning):  # -W error must not break off the work that warns
        warnings.warn(message, stacklevel=1)


def _divert(record: logging.LogRecord) -> bool:
    """A handler may be slow, or call the client, so a worker's records are handled on another thread."""
    if not on_worker():
        return True
    _records.post(partial(contextvars.copy_context().run, _handle, record))
    return False


def _handle(record: logging.LogRecord) -> None:
    with contextlib.suppress(Exception):
        logging.getLogger(record.name).handle(record)


def _after_fork() -> None:
    global _records
    _records = SerialQueue()


_logger.addFilter(_divert)
wire_logger.addFilter(_divert)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
