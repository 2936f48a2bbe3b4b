"""Multi-step submission: records several runs of a plan in one pass, each reading the previous run's output.

A submission and the copies around it idle an H100 for about 35 µs. Between the runs of one pass, small kernels do
the copying instead.
"""

from collections.abc import Sequence

import numpy as np
import wgpu

from executors.interface import Array
from executors.runtime.bindings import BoundPlan
from executors.runtime.pass_cache import PassCache
from executors.webgpu.device import BINDING_OFFSET_ALIGNMENT, Gpu
from executors.webgpu.native import CopyCommand, NativeDispatch
from planner.codegen.templating import MAX_WORKGROUPS_PER_DIMENSION
from planner.kernels.runtime.multi_step import WORKGROUP_SIZE, emit_multi_step_shader, emit_state_copy_shader
from specs.support.integers import ceil_div, round_up

MAX_STEPS_PER_SUBMISSION = 8
MAX_STATE_COPY_BYTES = 4 * WORKGROUP_SIZE * MAX_WORKGROUPS_PER_DIMENSION  # a one-dimensional grid covers it
ALIGNMENT_WORDS = BINDING_OFFSET_ALIGNMENT // 4

SizedBuffer = tuple[wgpu.GPUBuffer, int]  # a buffer, and the number of 32-bit words in use


class MultiStepRecorder:
    def __init__(
        self,
        gpu: Gpu,
        varying_input: SizedBuffer,
        output: SizedBuffer,
        feedback_input: wgpu.GPUBuffer,
        state_copies: Sequence[CopyCommand],
    ) -> None:
        """The host sets `varying_input` for each step. `feedback_input` receives the previous step's `output`.

        `state_copies` run between the steps. The caller records them after the last one.
        """
        self._queue = gpu.queue
        self._output, self._output_bytes = output[0], 4 * output[1]
        # One row per step: the step index, then the varying input, padded to the binding alignment.
        self._step_inputs = np.zeros(
            (MAX_STEPS_PER_SUBMISSION, round_up(1 + varying_input[1], ALIGNMENT_WORDS)), np.int32
        )
        self._step_inputs[:, 0] = range(MAX_STEPS_PER_SUBMISSION)
        self._step_inputs_buffer = gpu.create_buffer(self._step_inputs.nbytes)
        self._step_outputs_buffer = gpu.create_buffer(MAX_STEPS_PER_SUBMISSION * self._output_bytes)
        shader, row_bytes = (emit_multi_step_shader(), (False, True, False, True, True)), self._step_inputs[0].nbytes
        shared_bindings = [
            *((buffer, 0, 4 * word_count) for buffer, word_count in (varying_input, output)),
            feedback_input,
            self._step_outputs_buffer,
        ]
        grid = (ceil_div(max(varying_input[1], output[1]), WORKGROUP_SIZE), 1)
        self._copy_dispatches = [
            gpu.bind_dispatch(shader, [(self._step_inputs_buffer, step * row_bytes, row_bytes), *shared_bindings], grid)
            for step in range(MAX_STEPS_PER_SUBMISSION)
        ]
        self._state_dispatches = [
            gpu.bind_dispatch(
                (emit_state_copy_shader(), (False, True)),
                [(copy.source, 0, copy.byte_count), (copy.target, 0, copy.byte_count)],
                (ceil_div(copy.byte_count, 4 * WORKGROUP_SIZE), 1),
            )
            for copy in state_copies
        ]

    def record_steps(
        self, passes: PassCache, bound_plan: BoundPlan, step_inputs: Sequence[Array], readback_buffer: wgpu.GPUBuffer
    ) -> None:
        """Record one run of `bound_plan` per item of `step_inputs`, and append each output to `readback_buffer`."""
        step_count, queue = len(step_inputs), self._queue
        self._step_inputs[:step_count, 1 : 1 + step_inputs[0].size] = step_inputs
        queue.write_buffer(self._step_inputs_buffer, self._step_inputs[:step_count])
        passes.record_pass(
            (self, step_count), lambda: self._list_dispatches(bound_plan, step_count), (bound_plan, self)
        )
        earlier_output_bytes = (step_count - 1) * self._output_bytes
        queue.copy_buffers(
            [
                CopyCommand(self._step_outputs_buffer, readback_buffer, earlier_output_bytes),
                CopyCommand(self._output, readback_buffer, self._output_bytes, earlier_output_bytes),
            ]
        )

    def _list_dispatches(self, bound_plan: BoundPlan, step_count: int) -> list[NativeDispatch]:
        (step_dispatches,), dispatches = bound_plan.submissions, list[NativeDispatch]()
        for step_index, copy in enumerate(self._copy_dispatches[:step_count]):
            if step_index:
                dispatches += [state_copy.dispatch for state_copy in self._state_dispatches]
            dispatches += [copy.dispatch, *step_dispatches]
        return dispatches
