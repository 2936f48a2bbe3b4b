"""Progress bars and log messages. They go to standard error, so that standard output contains only results."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TextIO
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

MIN_PROGRESS_BAR_BYTES = 64 << 20
ProgressCallback = Callable[[int], None]
_progress_bars: "WeakKeyDictionary[Progress, None]" = WeakKeyDictionary()


def log_message(text: str) -> None:
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:  # a logging failure must not abort the command
        redirect_to_devnull(sys.stderr)


def redirect_to_devnull(stream: TextIO) -> None:
    """Redirect an unwritable `stream`, since Python would otherwise retry the flush at exit and print an error."""
    with Path(os.devnull).open("wb") as devnull:
        os.dup2(devnull.fileno(), stream.fileno())


def stop_progress_bars() -> None:
    """Stop all progress bars before an abrupt exit, which would otherwise leave the cursor hidden."""
    for bar in reversed(list(_progress_bars)):
        bar.stop()


def show_loading_progress(total_bytes: int) -> AbstractContextManager[ProgressCallback]:
    return (
        _show_progress_bar("Loading weights", 0, total_bytes, in_bytes=True)
        if total_bytes >= MIN_PROGRESS_BAR_BYTES
        else nullcontext(lambda _: None)
    )


def show_count_progress(title: str, completed_count: int, total_count: int) -> AbstractContextManager[ProgressCallback]:
    return _show_progress_bar(title, completed_count, total_count, in_bytes=False)


@contextmanager
def show_status(title: str) -> Iterator[None]:
    """Show `title` with the elapsed time during the block, if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich import progress

    with progress.Progress(title, progress.TimeElapsedColumn(), console=_get_console(), transient=True) as bar:
        _progress_bars[bar] = None
        bar.add_task("", total=None)
        yield


@contextmanager
def _show_progress_bar(
    title: str, completed_count: int, total_count: int, in_bytes: bool
) -> Iterator[ProgressCallback]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress

    if in_bytes:
        columns = progress.DownloadColumn(), progress.TransferSpeedColumn()
    else:
        columns = progress.MofNCompleteColumn(), progress.TimeRemainingColumn()  # type: ignore[assignment]
    with progress.Progress(title, progress.BarColumn(), *columns, console=_get_console(), transient=True) as bar:
        _progress_bars[bar] = None
        task = bar.add_task("", total=total_count, completed=completed_count)
        yield lambda increment: bar.advance(task, increment)


@cache
def _get_console() -> "Console":
    """Return the console that all progress bars share, so that they stack."""
    from rich.console import Console

    return Console(stderr=True)
