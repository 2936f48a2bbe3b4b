"""Pauses or defers Python's cyclic garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

START_UP_ALLOCATION_COUNT = 200_000  # of container objects; a little more than imports and loading a model create
DEFAULT_THRESHOLDS = gc.get_threshold()


def defer_first_collection() -> None:
    """Skip the collections during a command's start-up, which free nothing and take a sixth of its CPU time."""

    def restore_thresholds(*_: object) -> None:
        gc.set_threshold(*DEFAULT_THRESHOLDS)
        gc.callbacks.remove(restore_thresholds)

    gc.callbacks.append(restore_thresholds)
    gc.set_threshold(START_UP_ALLOCATION_COUNT)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the collector, which takes up to half of the time to bind and plan: both create many live objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
