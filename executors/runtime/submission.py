"""Splits a plan's dispatches into submissions that are short enough to avoid the driver's timeout."""

from collections.abc import Iterable, Sequence

from executors.webgpu.device import BoundDispatch
from executors.webgpu.native import CommandQueue, NativeDispatch
from planner.plan.physical_plan import Plan

MAX_SUBMISSION_US = 200_000  # estimated; drivers reset a device that spends about 2 s on one submission
MAX_DISPATCHES_PER_SUBMISSION = 2048  # lets the device start on a long loop while the host records the rest


def split_dispatch_order(plan: Plan, order: Iterable[int]) -> list[list[int]]:
    """Group `order`, which has indices into `plan.schedule.bound_dispatches`, by submission.

    Each iteration of a conditional loop starts and ends a submission, so that it can be repeated.
    """
    dispatch_indices = [index for index, _ in plan.schedule.bound_dispatches]
    times_us = [plan.dispatches[index].kernel.estimate.total_us for index in dispatch_indices]
    loop_ranges = [loop.dispatch_indices for loop in plan.loops if loop.flag_buffer_index is not None]
    boundaries = {index for loop_range in loop_ranges for index in (loop_range.start, loop_range.stop)}
    submissions: list[list[int]] = [[]]
    elapsed_us = 0.0
    for index in order:
        is_full = elapsed_us > MAX_SUBMISSION_US or len(submissions[-1]) == MAX_DISPATCHES_PER_SUBMISSION
        if is_full or (dispatch_indices[index] in boundaries and submissions[-1]):
            submissions.append([])
            elapsed_us = 0
        submissions[-1].append(index)
        elapsed_us += times_us[index]
    return submissions


def split_into_submissions(
    plan: Plan, bound_dispatches: Sequence[BoundDispatch], order: Iterable[int] | None = None
) -> list[list[NativeDispatch]]:
    """Return `bound_dispatches` in `order`, grouped by submission. The default order is the whole schedule."""
    return [
        [bound_dispatches[index].dispatch for index in indices]
        for indices in split_dispatch_order(plan, plan.schedule.order if order is None else order)
    ]


def record_submissions(queue: CommandQueue, submissions: Sequence[Sequence[NativeDispatch]]) -> None:
    """Record `submissions`, and submit all but the last.

    At most two are in flight, which keeps the device busy and bounds the wait after Ctrl-C.
    """
    previous_submission_index = None
    for dispatches in submissions[:-1]:
        queue.record_compute_pass(dispatches)
        queue.track_submission(submission_index := queue.submit())
        if previous_submission_index is not None:
            queue.wait_for_submission(previous_submission_index)
        previous_submission_index = submission_index
    queue.record_compute_pass(submissions[-1])
