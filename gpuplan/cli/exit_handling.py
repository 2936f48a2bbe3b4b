"""Exit handling: a failed command prints one message and exits with a status code, without a traceback."""

import _thread
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

from gpuplan.support.console import log_message, redirect_to_devnull
from specs.support.errors import DeviceError, UserError

EXIT_FAILURE = 1
EXIT_USER_ERROR = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Convert an expected exception into an error message and an exit status."""
    try:
        try:
            yield
        finally:
            _flush_stdout()
    except BrokenPipeError:  # the reader closed the pipe
        sys.exit(EXIT_BROKEN_PIPE)
    except UserError as error:
        _exit_with_error(str(error), EXIT_USER_ERROR)
    except OSError as error:
        _exit_with_error(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}", EXIT_USER_ERROR)
    except (DeviceError, MemoryError) as error:
        _exit_with_error(str(error) or "out of memory", EXIT_FAILURE)


def _exit_with_error(message: str, status: int) -> NoReturn:
    log_message(f"error: {message}")
    sys.exit(status)


def _flush_stdout() -> None:
    try:
        sys.stdout.flush()
    except OSError as error:
        redirect_to_devnull(sys.stdout)
        raise OSError(error.errno, error.strerror, "standard output") from None


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Exit on Ctrl-C, even if a library converts the KeyboardInterrupt or a finalizer suppresses it."""
    previous_handler, is_interrupted = signal.getsignal(signal.SIGINT), False

    def handle_sigint(_signal_number: int, _frame: FrameType | None) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        raise KeyboardInterrupt

    try:
        sys.unraisablehook = _reraise_interrupt
        if previous_handler is signal.default_int_handler:  # a background job ignores it
            signal.signal(signal.SIGINT, handle_sigint)
        yield
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or (is_interrupted and not isinstance(error, SystemExit)):
            sys.exit(EXIT_INTERRUPTED)
        raise
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _reraise_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Raise again, in the main thread, a KeyboardInterrupt that a finalizer suppressed."""
    if not isinstance(unraisable.exc_value, KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)
        return
    timer = threading.Timer(0.05, _thread.interrupt_main)  # without a delay, this hook would suppress it
    timer.daemon = True
    with suppress(RuntimeError):  # the interpreter is shutting down
        timer.start()


def configure_standard_streams() -> None:
    for stream_name in ("stdin", "stdout", "stderr"):
        if getattr(sys, stream_name) is None:  # closed, as by 2>&-; the next opened file would reuse its descriptor
            setattr(sys, stream_name, open(os.devnull, "r" if stream_name == "stdin" else "w"))  # noqa: PTH123, SIM115
    # Generated text may contain any character, and Windows defaults a redirected stream to a legacy code page.
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
