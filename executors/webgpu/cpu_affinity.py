"""Pins llvmpipe's worker threads to separate cores.

A dispatch wakes them all at once, and ends before Linux balances the load. Without affinity, they often queue on the
core that woke them while the others idle.
"""

import os
import threading
from contextlib import suppress
from itertools import groupby, pairwise
from pathlib import Path


def find_worker_threads() -> list[list[int]]:
    """Return the compute worker thread ids of each open llvmpipe device.

    Workers are unnamed. They start right after an equal number of rasterizer threads, which are named llvmpipe-N.
    """
    thread_names = {}
    for task_directory in Path("/proc/self/task").glob("*"):  # oldest first; empty except on Linux
        with suppress(OSError):  # the thread has exited
            thread_names[int(task_directory.name)] = (task_directory / "comm").read_bytes()
    python_thread_ids = {thread.native_id for thread in threading.enumerate()}
    native_thread_ids = [thread_id for thread_id in thread_names if thread_id not in python_thread_ids]
    groups = [
        (is_rasterizer, list(group))
        for is_rasterizer, group in groupby(
            native_thread_ids, lambda thread_id: thread_names[thread_id].startswith(b"llvmpipe-")
        )
    ]
    return [next_group[: len(group)] for (is_rasterizer, group), (_, next_group) in pairwise(groups) if is_rasterizer]


def set_worker_affinity() -> None:
    """Distribute each device's workers over the cores in the process's affinity mask."""
    for worker_ids in find_worker_threads():
        cores = sorted(os.sched_getaffinity(0))
        for index, worker_id in enumerate(worker_ids):
            with suppress(OSError):  # a sandbox may forbid it
                os.sched_setaffinity(worker_id, cores[index % len(cores) :: len(worker_ids)])
