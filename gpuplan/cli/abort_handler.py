"""Converts a native abort into an error message.

wgpu prints a long backtrace and aborts the process if it detects a lost device during a submit or a wait. No `except`
clause catches that, so native output to standard error is captured and SIGABRT is handled.
"""

import atexit
import ctypes
import os
import re
import signal
import sys
import tempfile
from contextlib import suppress
from functools import cache
from typing import Any

from executors.webgpu.errors import parse_device_error
from gpuplan.support.console import log_message, stop_progress_bars

_SignalHandler = ctypes.CFUNCTYPE(None, ctypes.c_int)
# A Rust panic that does not abort is also raised as an exception, which is reported before exit.
_PANIC_PATTERN = re.compile(
    r"^thread '.*panicked at .*\n.*\n(?:(?:stack backtrace:|note: |\s+\d+: |\s+at ).*\n)*", re.MULTILINE
)


@cache  # the cache also keeps the ctypes callback alive
def install_abort_handler() -> Any:
    """Redirect native standard error to a temporary file, and install the SIGABRT handler."""
    capture_file = tempfile.TemporaryFile()  # noqa: SIM115
    sys.stderr = os.fdopen(stderr_fd := os.dup(2), "w", 1, sys.stderr.encoding, sys.stderr.errors)
    os.dup2(capture_file.fileno(), 2)

    def stop_capture() -> str:
        """Restore standard error and return the captured text."""
        os.dup2(stderr_fd, 2)
        capture_file.seek(0)
        return capture_file.read().decode(errors="replace")

    def handle_abort(_signal_number: int) -> None:
        try:
            signal.alarm(5)  # the aborting thread may hold a lock that this handler needs
            stop_progress_bars()
            log_message(f"error: {parse_device_error(stop_capture() or 'a driver or a library aborted')}")
        finally:
            os._exit(1)

    def flush_captured_output() -> None:
        signal.signal(signal.SIGABRT, signal.SIG_DFL)
        with capture_file, suppress(OSError):
            if text := _PANIC_PATTERN.sub("", stop_capture()).strip():
                log_message(text)

    # Python-level signal handlers are deferred to the next bytecode, which never runs after an abort.
    ctypes.CDLL(None).signal(signal.SIGABRT, handler := _SignalHandler(handle_abort))
    atexit.register(flush_captured_output)
    return handler
