"""Prevents a forked child from using the GPU driver that its parent loaded.

The child has none of the driver's threads, so it would wait forever, and it shares the parent's kernel handles.
"""

import ctypes
import os

import wgpu

from specs.support.errors import UserError

is_driver_inherited = False
_is_driver_loaded = False


def mark_driver_loaded() -> None:
    global _is_driver_loaded
    _is_driver_loaded = True


def check_driver_not_inherited() -> None:
    if is_driver_inherited:
        raise UserError(
            "this process was forked after its parent loaded the GPU driver, so it cannot use a device, or a model or "
            "array on one. Start workers with `spawn`, as in multiprocessing.get_context('spawn').Pool(), and load "
            "the model in each worker."
        )


def _disable_inherited_driver() -> None:
    global is_driver_inherited
    if _is_driver_loaded:
        is_driver_inherited = True
        # Releasing an inherited object would call the driver, and could free the parent's device memory.
        for wgpu_class in (wgpu.GPUObjectBase, wgpu.GPUAdapter):
            wgpu_class.__del__ = lambda _: None
        _skip_inherited_exit_handlers()


def _skip_inherited_exit_handlers() -> None:
    """Make C's `exit` flush and call `_exit`: the driver's exit handlers join threads that the child lacks, and crash.

    Handlers run in reverse order of registration. Python's own shutdown precedes them all.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc, which passes the exit status to the handler
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_inherited_driver)
