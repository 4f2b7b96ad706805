"""Wraps one method of a framework's class, for the few routes that no instance and no hook can reach."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ..core.readers import Subscriber
from ..gateway import Gateway
from .base import subscriber


class Patch:
    """It is in place only while it has a holder. ``wrapper`` is called with the method, and then its arguments."""

    def __init__(self, owner: type, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._name, self._wrapper = owner, name, wrapper
        self._holders: set[object] = set()
        self._installed: Any = None

    def hold(self, holder: object) -> None:
        self._holders.add(holder)
        if self._installed is None:
            method = getattr(self._owner, self._name)

            @functools.wraps(method)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return self._wrapper(method, *args, **kwargs) if self._holders else method(*args, **kwargs)

            self._installed = patched
            setattr(self._owner, self._name, patched)

    def release(self, holder: object) -> None:
        """If another library has wrapped the method since, ours stays below that one, and does nothing."""
        self._holders.discard(holder)
        if not self._holders and (installed := self._installed) is getattr(self._owner, self._name):
            self._installed = None
            setattr(self._owner, self._name, installed.__wrapped__)

    def hold_while_alive(self, value: object) -> None:
        self.hold(holder := object())
        weakref.finalize(value, self.release, holder)

    def hold_while_open(self, gateway: Gateway) -> None:
        (holder := subscriber(gateway, _OpenClient)).patches.add(self)
        self.hold(holder)


class _OpenClient(Subscriber):
    def __init__(self) -> None:
        self.patches: set[Patch] = set()

    def stopped(self) -> None:
        while self.patches:
            self.patches.pop().release(self)
