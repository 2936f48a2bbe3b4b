"""Reads a run's status buffer, and raises the error of the first run-time check that failed."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import wgpu

from executors.webgpu.device import Gpu
from executors.webgpu.native import CopyCommand, StagingBuffer
from planner.plan.physical_plan import Plan
from specs.ir.attributes import Check

RUNS_PER_LOG = 32
MAX_UNREAD_LOGS = 2  # per executable


class StatusLog:
    """The status buffers of consecutive runs. One mapping reads them all, when the first is needed."""

    def __init__(self, checks: Sequence[Check], readback_buffer: StagingBuffer) -> None:
        self.readback_buffer = readback_buffer
        self.run_count = 0
        self.is_read = False
        self.failures: dict[int, tuple[Check, int]] = {}  # by run index: the first failed check, and its value
        self._checks = {check.slot: check for check in checks}

    def read_statuses(self) -> None:
        """Wait for the logged runs and populate `failures`. Later calls do nothing."""
        if not self.is_read:
            self.readback_buffer.map_async()
            with self.readback_buffer.map_array() as data:
                slots = data.view(np.int32).reshape(RUNS_PER_LOG, -1, 2)[: self.run_count].copy()
            for run_index, slot in np.argwhere(slots[..., 0]).tolist():
                self.failures.setdefault(run_index, (self._checks[slot], int(slots[run_index, slot, 1])))
            self.is_read = True


class RunStatus(NamedTuple):
    log: StatusLog
    run_index: int


def raise_on_failure(statuses: Iterable[RunStatus]) -> None:
    """Wait for the runs, and raise the error of the first that failed."""
    for log, run_index in statuses:
        log.read_statuses()
        if run_index in log.failures:
            check, value = log.failures[run_index]
            raise check.create_error(value)


def filter_pending_statuses(statuses: Iterable[RunStatus]) -> list[RunStatus]:
    """Return the distinct unread statuses, without waiting. Raise if an already read status has a failure."""
    unique_statuses = dict.fromkeys(statuses)
    raise_on_failure(status for status in unique_statuses if status.log.is_read)
    return [status for status in unique_statuses if not status.log.is_read]


class RunChecker:
    """Begins and finishes the runs of one plan. A plan without checks gets no extra command."""

    def __init__(self, gpu: Gpu, plan: Plan, buffers: Mapping[int, wgpu.GPUBuffer]) -> None:
        self._gpu = gpu
        self._checks = plan.checks
        self._logs: deque[StatusLog] = deque()
        self._reset_command = None
        if plan.status_buffer_index is not None:
            status_buffer = buffers[plan.status_buffer_index]
            self._reset_command = CopyCommand(gpu.create_buffer(status_buffer.size), status_buffer, status_buffer.size)

    def begin_run(self) -> None:
        """Drop the commands of an interrupted run, and zero the status buffer."""
        self._gpu.queue.discard_commands()
        if self._reset_command:
            self._gpu.queue.copy_buffers([self._reset_command])

    def finish_run(self, state_updates: Sequence[CopyCommand]) -> list[RunStatus]:
        """Record the run's last commands, for the caller to submit. They apply `state_updates` unless a check fails.

        Return a list with the run's status if it is still unread.
        """
        queue, statuses = self._gpu.queue, []
        if self._reset_command:
            log, status_buffer = self._get_open_log(self._reset_command.byte_count), self._reset_command.target
            size, statuses = status_buffer.size, [RunStatus(log, log.run_count)]
            queue.copy_buffers([CopyCommand(status_buffer, log.readback_buffer.buffer, size, log.run_count * size)])
            log.run_count += 1
        if not state_updates:
            return statuses
        if statuses:
            queue.submit()
            raise_on_failure(statuses)
        queue.copy_buffers(state_updates)
        return []

    def _get_open_log(self, status_bytes: int) -> StatusLog:
        """Return a log with capacity for one more run. A new log reuses the oldest one's buffer if possible."""
        logs = self._logs
        if not logs or logs[-1].is_read or logs[-1].run_count == RUNS_PER_LOG:
            if logs and (logs[0].is_read or len(logs) == MAX_UNREAD_LOGS):
                logs[0].read_statuses()
                readback_buffer = logs.popleft().readback_buffer
            else:
                readback_buffer = self._gpu.create_staging_buffer(RUNS_PER_LOG * status_bytes)
            logs.append(StatusLog(self._checks, readback_buffer))
        return logs[-1]
