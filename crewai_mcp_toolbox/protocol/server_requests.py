"""Answers the requests that a server makes of us. A call's clock stands still while a person answers its question."""

import asyncio
import contextlib
import contextvars
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ..helpers.log import log
from ..helpers.text import shorten
from ..runtime.dispatch import ask, current_call
from ..schema import Schema, fit, parameters, snapshot
from ..schema.values import path_text
from ..settings import ServerSpec
from ..transports.base import Exchange, Relay, Transport
from ..values.events import Elicitation

METHOD_NOT_FOUND = -32601

_CAPABILITIES = {"roots/list": "roots", "sampling/createMessage": "sampling", "elicitation/create": "elicitation"}
_WHY_NOT = {
    "roots": "Give the server its folders in its arguments or env.",
    "sampling": "Give the server a model of its own, if it can take one.",
    "elicitation": "Pass on_elicit to answer a server's forms. Questions in URL mode cannot be answered.",
}


def client_capabilities(spec: ServerSpec) -> dict[str, Any]:
    return {"elicitation": {"form": {}}} if spec.on_elicit else {}


def lacking(capability: str) -> str:
    """Says that we do not offer this capability, and what the user can do instead."""
    return f"The client does not offer the capability {capability!r}. {_WHY_NOT.get(capability, '')}".rstrip()


async def answer_request(
    spec: ServerSpec, method: str, params: dict[str, Any], relay: Relay | None, key: str = "question"
) -> dict[str, Any]:
    """The ``result`` or ``error`` member of the reply."""
    if method == "ping":
        return {"result": {}}
    if method == "elicitation/create" and relay is not None and params.get("mode", "form") == "form":
        return {"result": await asyncio.wrap_future(relay.on_question(key, params))}
    if method != "elicitation/create" or spec.on_elicit is None or params.get("mode", "form") != "form":
        # Servers pass these words on in the tool's error, so they are written for the user.
        return {"error": {"code": METHOD_NOT_FOUND, "message": lacking(_CAPABILITIES.get(method) or shorten(method))}}
    try:
        requested = params.get("requestedSchema") or {}
        schema = Schema(requested)
        answer = await ask(spec.on_elicit, Elicitation(spec.name, str(params.get("message", "")), requested))
        if answer is None:
            return {"result": {"action": "decline"}}
        content, _ = fit(schema, snapshot(answer), drop_nulls=True)
    except Exception as error:
        log.warning("on_elicit failed, so the question was cancelled", server=spec.name, error=type(error).__name__)
        return {"result": {"action": "cancel"}}
    content = {**{p.name: p.default[0] for p in parameters(schema) if p.default not in ([], [None])}, **content}
    if errors := schema.errors(content):
        faults = [f"{path_text(error.absolute_path)}: {error.validator}" for error in errors]  # never the values
        log.warning("on_elicit's answer does not fit the schema, so it was cancelled", server=spec.name, faults=faults)
        return {"result": {"action": "cancel"}}
    return {"result": {"action": "accept", "content": content}}


@dataclass
class _Question:
    askers: set[Exchange]  # the transport may not say which of the calls in flight is asking
    pause: contextlib.ExitStack
    answer: asyncio.Task[dict[str, Any]]


class ServerRequests:
    def __init__(self, spec: ServerSpec, transport: Transport) -> None:
        self._spec = spec
        self._transport = transport
        self._opener = contextvars.copy_context()
        self._open: dict[str, _Question] = {}
        self._given_up: dict[object, float] = {}  # until when a call that a front's client gave up may still run
        self.replies: deque[dict[str, Any]] = deque(maxlen=32)  # the latest, to know them if the server prints them

    def ask(
        self,
        request_id: object,
        method: str,
        params: dict[str, Any],
        askers: Iterable[Exchange],
        origin: Exchange | None,
    ) -> None:
        """``askers`` are the calls that it may belong to. ``origin`` is the one whose response carried it, if any."""
        self.withdraw(request_id)
        calls = set(askers if method == "elicitation/create" else ())  # others are answered at once
        asker = self._owner(calls, origin)
        context = (asker.context if asker else self._opener).copy()
        answer = context.run(
            asyncio.ensure_future, answer_request(self._spec, method, params, asker.relay if asker else None)
        )
        self._open[str(request_id)] = question = _Question(calls, contextlib.ExitStack(), answer)
        for exchange in question.askers:
            question.pause.enter_context(exchange.deadline.paused())

        def reply(_: object) -> None:
            question.pause.close()
            if self._open.get(str(request_id)) is question:
                del self._open[str(request_id)]
                outcome = {"result": {"action": "cancel"}} if answer.cancelled() else answer.result()
                message = {"jsonrpc": "2.0", "id": request_id, **outcome}
                self.replies.append(message)
                self._transport.send_about(message, asker) if asker else self._transport.send(message)

        answer.add_done_callback(reply, context=context)

    def relay_log(self, params: dict[str, Any], askers: Iterable[Exchange], origin: Exchange | None) -> None:
        if (owner := self._owner(set(askers), origin)) and owner.relay is not None:
            owner.relay.on_log(params)

    def withdraw(self, request_id: object) -> None:
        if question := self._open.pop(str(request_id), None):
            question.answer.cancel()

    def withdraw_all(self) -> None:
        for key in list(self._open):
            self.withdraw(key)

    def call_ended(self, exchange: Exchange, *, answered: bool) -> None:
        if exchange.relay is not None and exchange.sent and not answered:
            self._forget_old_calls()
            self._given_up[exchange.relay.client] = monotonic() + self._spec.config.per_call_timeout
        for question in self._open.values():
            if exchange in question.askers:
                question.askers.remove(exchange)
                if not answered:  # it may have been the asker, and the others must not wait on its person
                    question.pause.close()
                if not question.askers:
                    question.answer.cancel()

    def _owner(self, askers: set[Exchange], origin: Exchange | None) -> Exchange | None:
        """A server may ignore a cancellation, so a call that another client gave up could be the one that speaks."""
        owner = _certain(askers)
        if owner is None or owner is origin or owner.relay is None:
            return owner
        self._forget_old_calls()
        return owner if all(client is owner.relay.client for client in self._given_up) else None

    def _forget_old_calls(self) -> None:
        self._given_up = {client: until for client, until in self._given_up.items() if until > monotonic()}


def _certain(askers: set[Exchange]) -> Exchange | None:
    """One of the calls, if all have the same caller. A guess could put one user's question to another user."""
    one = next(iter(askers), None)
    if one is None:
        return None
    same = all(
        (each.headers or {}) == (one.headers or {})
        and (each.relay and each.relay.client) is (one.relay and one.relay.client)
        and set(each.context) == set(one.context)
        and all(value is one.context[name] or name is current_call for name, value in each.context.items())
        for each in askers
    )
    return one if same else None
