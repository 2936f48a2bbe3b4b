"""The locks that make the public API thread-safe.

`RUNTIME_LOCK` guards shared state: each device's command encoder, the executable caches, a model's state, and the
process-wide state of binding and planning, such as interned nodes. Public calls acquire it; the code below them assumes
that it is held. It is never held across a `yield` or while a caller's iterator runs, and finalizers never acquire it.

`DRIVER_LOCK` guards finding and opening devices, which can overlap with other work. Never acquire `RUNTIME_LOCK` while
holding it.
"""

import concurrent.futures.thread  # noqa: F401 (see register_at_fork below)
import os
import threading
from collections.abc import Callable
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")

RUNTIME_LOCK = threading.RLock()
DRIVER_LOCK = threading.RLock()


def synchronized(function: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
    """Hold `RUNTIME_LOCK` during each call. Hot paths use `with RUNTIME_LOCK`, which saves a function call."""

    @wraps(function)
    def call_with_lock(*args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        with RUNTIME_LOCK:
            return function(*args, **kwargs)

    return call_with_lock


class synchronized_cached_property(cached_property[_Result]):
    """A `cached_property` that is computed once, under `RUNTIME_LOCK`.

    The base class has no lock from Python 3.12 on. In 3.11 it has its own, which must be acquired second.
    """

    if not TYPE_CHECKING:  # so that the base class's overloads give the property's type

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            with RUNTIME_LOCK:
                return super().__get__(instance, owner)


# A fork waits for running calls, so that the child inherits no half-updated state. `before` hooks run in reverse order
# of registration, so ours precede those of logging and concurrent.futures, whose locks a running call may still need.
if hasattr(os, "register_at_fork"):
    for _lock in (DRIVER_LOCK, RUNTIME_LOCK):
        os.register_at_fork(
            before=_lock.acquire,
            after_in_parent=_lock.release,
            after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
        )
