"""A plan with its pipelines and buffers on a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import wgpu

from executors.interface import Array
from executors.runtime.bindings import BindingCache, BufferMap
from executors.runtime.conditional_loops import LoopRecorder
from executors.runtime.device_arrays import DeviceArray, PooledBuffer, to_buffer_data
from executors.runtime.multi_step import (
    ALIGNMENT_WORDS,
    MAX_STATE_COPY_BYTES,
    MAX_STEPS_PER_SUBMISSION,
    MultiStepRecorder,
)
from executors.runtime.pass_cache import PassCache
from executors.runtime.readback import OutputReader, OutputTypes, Readback, ReadbackBuffers
from executors.runtime.runtime_checks import RunChecker, RunStatus, filter_pending_statuses, raise_on_failure
from executors.runtime.submission import split_dispatch_order, split_into_submissions
from executors.webgpu.device import BoundDispatch, Gpu
from executors.webgpu.native import CopyCommand, NativeDispatch
from planner.plan.physical_plan import Plan
from specs.ir.row_padding import ROW_COUNT_INPUT
from specs.support.integers import ceil_power_of_two

MAX_MULTI_STEP_OUTPUT_ELEMENTS = 1024
CALLS_PER_SYNC = 64  # `run_on_device` runs at most twice this many calls ahead of the device


class Executable:
    """Runs one plan. The methods differ in the input and output buffers that they bind.

    `submit` and `submit_multi_step` bind resident buffers, which keep their values between runs. `run_on_device` and
    `run_to_host` bind device arrays without copying, and take output buffers from a pool.

    If the graph has dynamic rows, the input `ROW_COUNT_INPUT` limits a run to that many. Arrays with rows are then
    shorter than the plan's, and kernels skip the padding.
    """

    def __init__(
        self,
        gpu: Gpu,
        plan: Plan,
        fixed_buffers: dict[int, wgpu.GPUBuffer],
        pipelines: Sequence[wgpu.GPUComputePipeline],
    ) -> None:
        """`fixed_buffers` has all buffers of `plan` except its inputs and outputs."""
        self.gpu = gpu
        self.plan = plan
        self.fixed_buffers = fixed_buffers
        self.max_steps_per_submission = MAX_STEPS_PER_SUBMISSION if _is_multi_step_supported(plan) else 1
        self._pipelines = pipelines  # referenced so that the device does not evict them
        self._bindings = BindingCache(gpu, plan, fixed_buffers)
        self._passes = PassCache(gpu.queue)  # of the runs that bind the resident buffers
        self._checker = RunChecker(gpu, plan, fixed_buffers)
        self._loop_recorder = LoopRecorder(gpu, plan, fixed_buffers)
        self._reader = OutputReader(gpu, plan, self.max_steps_per_submission)
        self._resident_buffers: dict[int, wgpu.GPUBuffer] = {}
        self._free_output_buffers: dict[int, list[wgpu.GPUBuffer]] = {index: [] for index in plan.outputs.values()}
        self._multi_step_recorders: dict[tuple[str, str, int], MultiStepRecorder] = {}
        self._estimated_us = plan.estimated_us
        self._call_count = 0
        self._sync_submission_index = 0  # the submission that the next synchronization waits for

    @cached_property
    def _resident_io_buffers(self) -> BufferMap:
        indices = (*self.plan.inputs.values(), *self.plan.outputs.values())
        return {index: self._get_resident_buffer(index) for index in indices}

    @cached_property
    def buffers(self) -> list[wgpu.GPUBuffer]:
        """The buffers that `submit` binds, parallel to `plan.buffers`."""
        buffers = {**self.fixed_buffers, **self._resident_io_buffers}
        return [buffers[index] for index in range(len(self.plan.buffers))]

    @cached_property
    def bound_dispatches(self) -> list[BoundDispatch]:
        """The dispatches that `submit` runs, parallel to `plan.schedule.bound_dispatches`."""
        return self._bindings.get_bound_plan(self._resident_io_buffers).bound_dispatches

    @cached_property
    def submissions(self) -> list[list[NativeDispatch]]:
        """`bound_dispatches` in execution order, grouped by submission."""
        return split_into_submissions(self.plan, self.bound_dispatches)

    def allocate_resident_buffers(self) -> None:
        """Create the buffers and bind groups that the first `submit` would otherwise create."""
        self._bindings.get_bound_plan(self._resident_io_buffers)
        self._reader.release_buffers(self._reader.acquire_buffers())

    def replace_buffer(self, previous_buffer: wgpu.GPUBuffer, buffer: wgpu.GPUBuffer) -> None:
        """Bind `buffer` in later runs, wherever `previous_buffer` is a fixed buffer."""
        for index in [index for index, fixed_buffer in self.fixed_buffers.items() if fixed_buffer is previous_buffer]:
            self.fixed_buffers[index] = buffer
            self._bindings.evict_bindings(index)
        self._passes.clear()
        for name in ("buffers", "bound_dispatches", "submissions"):
            vars(self).pop(name, None)

    def write_inputs(self, inputs: Mapping[str, Array]) -> None:
        """Write `inputs` to the resident buffers. A shorter array replaces only the leading elements."""
        plan, io_buffers = self.plan, self._resident_io_buffers
        for name, array in inputs.items():
            if name in plan.inputs:  # an unused input has no buffer
                dtype = np.float32 if plan.graph.inputs[name].dtype == "f32" else np.int32
                self.gpu.queue.write_buffer(io_buffers[plan.inputs[name]], np.ascontiguousarray(array, dtype))

    def submit(self, inputs: Mapping[str, Array], feed: Mapping[str, tuple[Any, str]] | None = None) -> GpuRunFuture:
        """Queue a run; see `ExecutableProtocol.submit`."""
        plan, queue, io_buffers = self.plan, self.gpu.queue, self._resident_io_buffers
        readback_buffers = self._reader.acquire_buffers()
        self._checker.begin_run()
        self.write_inputs(inputs)
        for name, (future, output_name) in (feed or {}).items():
            source = future.executable.buffers[future.executable.plan.outputs[output_name]]
            queue.copy_buffers([CopyCommand(source, io_buffers[plan.inputs[name]], 4 * plan.graph.inputs[name].size)])
        row_count, bound_plan = _get_row_count(inputs), self._bindings.get_bound_plan(io_buffers)
        if len(bound_plan.submissions) == 1:
            self._passes.record_pass(
                row_count, lambda: self._bindings.get_submissions(io_buffers, row_count)[0], bound_plan
            )
        else:
            self._loop_recorder.record_run(self._bindings.get_submissions(io_buffers, row_count))
        return self._submit_with_copies(io_buffers, readback_buffers, row_count)

    def get_multi_step_recorder(self, varying_input: str, feedback_input: str, prefix_size: int) -> MultiStepRecorder:
        """Return a recorder for `submit_multi_step`.

        The host sets up to `prefix_size` leading elements of the integer input `varying_input` per step.
        `feedback_input` receives the previous step's output.
        """
        plan, buffers = self.plan, self._resident_io_buffers
        word_count = min(plan.graph.inputs[varying_input].size, ceil_power_of_two(max(prefix_size, ALIGNMENT_WORDS)))
        key = (varying_input, feedback_input, word_count)
        if key not in self._multi_step_recorders:
            ((output_name, output_index),) = plan.outputs.items()
            self._multi_step_recorders[key] = MultiStepRecorder(
                self.gpu,
                (buffers[plan.inputs[varying_input]], word_count),
                (buffers[output_index], plan.graph.outputs[output_name].size),
                buffers[plan.inputs[feedback_input]],
                self._list_state_copies(buffers),
            )
        return self._multi_step_recorders[key]

    def submit_multi_step(self, recorder: MultiStepRecorder, step_inputs: Sequence[Array]) -> GpuRunFuture:
        """Queue one run per item of `step_inputs`, at most `max_steps_per_submission`, and concatenate the outputs."""
        io_buffers, readback_buffers = self._resident_io_buffers, self._reader.acquire_buffers()
        self._checker.begin_run()
        (readback_buffer,) = readback_buffers.values()
        recorder.record_steps(
            self._passes, self._bindings.get_bound_plan(io_buffers), step_inputs, readback_buffer.buffer
        )
        return self._submit_with_readback(
            io_buffers, readback_buffers, self._reader.get_output_types(None), len(step_inputs)
        )

    def run_on_device(self, inputs: Mapping[str, Array | DeviceArray]) -> dict[str, DeviceArray]:
        """Queue a run on all of `inputs`, and return its outputs without waiting."""
        gpu, statuses = self.gpu, _collect_statuses(inputs)
        if statuses and self.plan.state_copies:
            raise_on_failure(statuses)  # before a failed run's output reaches the state
        row_count = _get_row_count(inputs)
        io_buffers, pooled_outputs = self._record_run(inputs, row_count)
        statuses += self._finish_run(io_buffers)
        self._call_count += 1
        # The upload of a host array holds staging memory until its submission finishes.
        if self._call_count % CALLS_PER_SYNC == 0 or any(
            type(array) is not DeviceArray and array.ndim for array in inputs.values()
        ):
            submission_index = gpu.queue.submit()
            if self._sync_submission_index:
                gpu.queue.wait_for_submission(self._sync_submission_index)
            gpu.queue.track_submission(submission_index)
            self._sync_submission_index = submission_index
        else:
            gpu.queue.defer_commands(self._estimated_us)
        output_indices = self.plan.outputs
        return {
            name: DeviceArray(
                gpu,
                pooled_outputs[output_indices[name]] if name in output_indices else PooledBuffer(gpu.create_buffer(16)),
                shape,
                dtype,
                statuses,
            )
            for name, (shape, dtype) in self._reader.get_output_types(row_count).items()
        }

    def run_to_host(self, inputs: Mapping[str, Array | DeviceArray]) -> dict[str, Array]:
        """Run on all of `inputs`, and wait for the outputs."""
        raise_on_failure(_collect_statuses(inputs))
        readback_buffers = self._reader.acquire_buffers()
        row_count = _get_row_count(inputs)
        io_buffers, _pooled_outputs = self._record_run(inputs, row_count)
        return self._submit_with_copies(io_buffers, readback_buffers, row_count).result()

    def _get_resident_buffer(self, buffer_index: int) -> wgpu.GPUBuffer:
        if buffer_index not in self._resident_buffers:
            self._resident_buffers[buffer_index] = self.gpu.create_buffer(self.plan.buffers[buffer_index].bytes)
        return self._resident_buffers[buffer_index]

    def _record_run(
        self, inputs: Mapping[str, Array | DeviceArray], row_count: int | None
    ) -> tuple[BufferMap, dict[int, PooledBuffer]]:
        """Record a run up to its last submission. Return its input and output buffers, and the pooled outputs."""
        gpu, plan = self.gpu, self.plan
        self._checker.begin_run()
        io_buffers, pooled_outputs = {}, {}
        for name, index in plan.inputs.items():
            array = inputs[name]
            if isinstance(array, DeviceArray):
                io_buffers[index] = array.pooled_buffer.buffer
            else:
                io_buffers[index] = self._get_resident_buffer(index)
                gpu.queue.write_buffer(io_buffers[index], to_buffer_data(array))
        for index, free_buffers in self._free_output_buffers.items():
            io_buffers[index] = free_buffers.pop() if free_buffers else gpu.create_buffer(plan.buffers[index].bytes)
            pooled_outputs[index] = PooledBuffer(io_buffers[index], free_buffers)
        self._loop_recorder.record_run(self._bindings.get_submissions(io_buffers, row_count))
        return io_buffers, pooled_outputs

    def _finish_run(self, io_buffers: BufferMap) -> list[RunStatus]:
        """Record the run's state updates, and return its statuses."""
        return self._checker.finish_run(self._list_state_copies(io_buffers) if self.plan.state_copies else ())

    def _list_state_copies(self, io_buffers: BufferMap) -> list[CopyCommand]:
        buffers = {**self.fixed_buffers, **io_buffers}
        return [CopyCommand(buffers[source], buffers[target], size) for source, target, size in self.plan.state_copies]

    def _submit_with_copies(
        self, io_buffers: BufferMap, readback_buffers: ReadbackBuffers, row_count: int | None
    ) -> GpuRunFuture:
        output_types = self._reader.get_output_types(row_count)
        self._reader.record_copies(io_buffers, readback_buffers, output_types)
        return self._submit_with_readback(io_buffers, readback_buffers, output_types)

    def _submit_with_readback(
        self, io_buffers: BufferMap, readback_buffers: ReadbackBuffers, output_types: OutputTypes, step_count: int = 1
    ) -> GpuRunFuture:
        statuses = self._finish_run(io_buffers)
        self.gpu.queue.submit()
        readback = self._reader.start_readback(readback_buffers, step_count, output_types)
        self._passes.prefetch_last_pass()
        return GpuRunFuture(self, self._reader, readback, statuses)


class GpuRunFuture:
    def __init__(
        self, executable: Executable, reader: OutputReader, readback: Readback, statuses: Sequence[RunStatus]
    ) -> None:
        self.executable = executable
        self.step_count = readback.step_count
        self._reader = reader
        self._readback = readback
        self._statuses = statuses

    def result(self) -> dict[str, Array]:
        outputs = self.read_outputs()
        raise_on_failure(self._statuses)
        return outputs

    def read_outputs(self) -> dict[str, Array]:
        """Return the outputs, even if a run-time check failed."""
        return self._reader.read_outputs(self._readback)


def _is_multi_step_supported(plan: Plan) -> bool:
    """Return whether `plan` has one small output, a single submission, and only small, unconditional state copies."""
    output_sizes = [node.size for node in plan.graph.outputs.values()]
    return (
        len(output_sizes) == 1
        and output_sizes[0] <= MAX_MULTI_STEP_OUTPUT_ELEMENTS
        and all(size <= MAX_STATE_COPY_BYTES and not plan.checks for _, _, size in plan.state_copies)
        and len(split_dispatch_order(plan, plan.schedule.order)) == 1
    )


def _get_row_count(inputs: Mapping[str, Array | DeviceArray]) -> int | None:
    return int(inputs[ROW_COUNT_INPUT]) if ROW_COUNT_INPUT in inputs else None


def _collect_statuses(inputs: Mapping[str, Array | DeviceArray]) -> list[RunStatus]:
    """Return the unread statuses of the runs that produced `inputs`."""
    statuses = [status for array in inputs.values() if type(array) is DeviceArray for status in array.statuses]
    return statuses and filter_pending_statuses(statuses)
