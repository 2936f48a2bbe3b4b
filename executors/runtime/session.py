"""A session holds the buffers that the plans of one model share on a device: weights, state and scratch."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from weakref import WeakSet, WeakValueDictionary

import wgpu

from executors.runtime.executable import Executable
from executors.runtime.scratch_pool import ScratchPool
from executors.runtime.upload import ProgressCallback, upload_weights
from executors.webgpu.device import Gpu
from planner.plan.physical_plan import Plan
from specs.ir.opcodes import Op

ProgressBarFactory = Callable[[int], AbstractContextManager[ProgressCallback]]  # takes the total bytes to upload


class Session:
    def __init__(self, gpu: Gpu, show_progress: ProgressBarFactory | None = None) -> None:
        self.gpu = gpu
        self.scratch_pool = ScratchPool(gpu)
        self.upload_budget_bytes = math.inf  # device memory that an upload may use for staging
        self._show_progress = show_progress or (lambda _total_bytes: nullcontext(lambda _uploaded_bytes: None))
        self._weights: dict[object, wgpu.GPUBuffer] = {}
        self.state_buffers: dict[object, wgpu.GPUBuffer] = {}
        self._executables: WeakSet[Executable] = WeakSet()  # those that bind `state_buffers`
        # Folded constants can depend on a plan's sizes, so they are freed with the executables that use them. Those of
        # the latest plan with constants are retained, so that replacing its executable does not recompute them.
        self._constants: WeakValueDictionary[object, wgpu.GPUBuffer] = WeakValueDictionary()
        self._retained_constants: dict[object, wgpu.GPUBuffer] = {}

    @property
    def persistent_bytes(self) -> dict[object, int]:
        """The size of each weight, constant and state buffer, by key."""
        return {key: buffer.size for key, buffer in self._get_persistent_buffers().items()}

    def evict_weights(self, keys: Iterable[object]) -> None:
        for key in keys:
            for buffers in (self._weights, self._constants, self._retained_constants):
                buffers.pop(key, None)

    def clear_state(self) -> None:
        self.state_buffers, self._executables = {}, WeakSet()

    def replace_state_buffer(self, key: object, buffer: wgpu.GPUBuffer) -> None:
        """Make every executable bind `buffer` for `key` in its later runs, and free the previous buffer."""
        previous_buffer, self.state_buffers[key] = self.state_buffers[key], buffer
        try:
            for executable in self._executables:
                executable.replace_buffer(previous_buffer, buffer)
        finally:  # an executable that a KeyboardInterrupt skipped must fail, not read outdated state
            previous_buffer.destroy()

    def copy_without_state(self) -> Session:
        """Return a session that shares only the weights and constants with this one."""
        session = copy.copy(self)
        session.clear_state()
        session.scratch_pool = ScratchPool(self.gpu)
        return session

    def create_executable(self, plan: Plan) -> Executable:
        """Compile the shaders of `plan`, allocate its buffers except inputs and outputs, and upload new weights."""
        gpu = self.gpu
        gpu.queue.discard_commands()
        pipelines = gpu.compile_shaders(dispatch.kernel.pipeline_key for dispatch in plan.dispatches)
        persistent_buffers = self._get_persistent_buffers()
        io_indices = {*plan.inputs.values(), *plan.outputs.values()}
        buffers = self.scratch_pool.allocate_buffers(plan)
        for index, planned_buffer in enumerate(plan.buffers):
            if index not in buffers and index not in io_indices:
                create_buffer = gpu.create_host_buffer if planned_buffer.kind == "host" else gpu.create_buffer
                buffers[index] = persistent_buffers.get(planned_buffer.key) or create_buffer(planned_buffer.bytes)
        uploads = [
            (plan.buffers[index], buffer)
            for index, buffer in buffers.items()
            if plan.buffers[index].value and plan.buffers[index].key not in persistent_buffers
        ]
        if uploads:
            with self._show_progress(sum(planned_buffer.bytes for planned_buffer, _ in uploads)) as report_progress:
                upload_weights(gpu, uploads, report_progress, self.upload_budget_bytes)
        self._register_persistent_buffers(plan, buffers)  # last, because an upload can be interrupted
        self._executables.add(executable := Executable(gpu, plan, buffers, pipelines))
        return executable

    def _get_persistent_buffers(self) -> dict[object, wgpu.GPUBuffer]:
        return self._weights | dict(self._constants.items()) | self.state_buffers

    def _register_persistent_buffers(self, plan: Plan, buffers: dict[int, wgpu.GPUBuffer]) -> None:
        constants = {}
        for index, buffer in buffers.items():
            planned_buffer = plan.buffers[index]
            if planned_buffer.value and planned_buffer.value.op is Op.CONSTANT:
                constants[planned_buffer.key] = buffer
            elif planned_buffer.key:
                (self._weights if planned_buffer.value else self.state_buffers)[planned_buffer.key] = buffer
        if constants:
            self._constants.update(constants)
            self._retained_constants.clear()
            self._retained_constants.update(constants)
