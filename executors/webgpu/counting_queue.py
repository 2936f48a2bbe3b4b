"""Detects failed submissions on Metal, which wgpu reports as completed.

Metal abandons a command buffer after a timeout or when memory runs out, and wgpu signals its fence regardless. A
readback buffer would then hold an earlier run's results. So each compute pass ends by incrementing a counter on the
device, and each submission reads that counter back.
"""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import wgpu

from executors.webgpu.native import (
    CommandBuffer,
    CommandQueue,
    CopyCommand,
    NativeDispatch,
    StagingBuffer,
    create_native_dispatch,
)

_Usage = wgpu.BufferUsage
_COUNTER_BYTES = 4
_INCREMENT_SHADER = """@group(0) @binding(0) var<storage, read_write> pass_count: u32;
@compute @workgroup_size(1) fn main() { pass_count++; }"""


class PassCountingQueue(CommandQueue):
    """Sets `has_failed` if the device completed fewer passes than were submitted."""

    def __init__(self, device: wgpu.GPUDevice) -> None:
        super().__init__(device)
        self._counter = device.create_buffer(size=_COUNTER_BYTES, usage=_Usage.STORAGE | _Usage.COPY_SRC)
        stage = {"module": device.create_shader_module(code=_INCREMENT_SHADER), "entry_point": "main"}
        self._pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
        self._bind_group = device.create_bind_group(
            layout=self._pipeline.get_bind_group_layout(0), entries=[{"binding": 0, "resource": self._counter}]
        )
        self._increment = create_native_dispatch(self._pipeline, self._bind_group, (1, 1))
        # Each count increases after its command, so an interrupted call cannot cause a false failure.
        self._recorded_pass_count = self._submitted_pass_count = 0
        self._pending_readbacks: deque[tuple[StagingBuffer, int]] = deque()  # each with its expected count

    def record_compute_pass(
        self, dispatches: Sequence[NativeDispatch], timestamps: tuple[wgpu.GPUQuerySet, int] | None = None
    ) -> None:
        """Record one pass. A timed pass is not counted, because the increment would add to its time."""
        super().record_compute_pass(dispatches if timestamps else [*dispatches, self._increment], timestamps)
        self._recorded_pass_count += not timestamps

    def encode_compute_pass(self, dispatches: Sequence[NativeDispatch]) -> CommandBuffer:
        return super().encode_compute_pass([*dispatches, self._increment])

    def append_command_buffer(self, command_buffer: CommandBuffer) -> None:
        super().append_command_buffer(command_buffer)
        self._recorded_pass_count += 1

    def discard_commands(self) -> None:
        self._recorded_pass_count = 0
        super().discard_commands()

    def defer_commands(self, estimated_us: float) -> None:
        pass_count, self._recorded_pass_count = self._recorded_pass_count, 0
        super().defer_commands(estimated_us)
        self._submitted_pass_count += pass_count  # the next `submit` checks them

    def submit(self) -> int:
        # A new buffer is zeroed, so it also reveals a failure of the copies at the end of the submission.
        buffer = self._device_owner.create_buffer(size=_COUNTER_BYTES, usage=_Usage.MAP_READ | _Usage.COPY_DST)
        self.copy_buffers([CopyCommand(self._counter, buffer, _COUNTER_BYTES)])
        pass_count, self._recorded_pass_count = self._recorded_pass_count, 0
        submission_index = super().submit()
        self._submitted_pass_count += pass_count
        readback_buffer = StagingBuffer(self, buffer)
        readback_buffer.map_async()
        self._pending_readbacks.append((readback_buffer, self._submitted_pass_count))
        self._check_completed_submissions()
        return submission_index

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        super().wait_until(is_done)
        self._check_completed_submissions()

    def _check_completed_submissions(self) -> None:
        while self._pending_readbacks and self._pending_readbacks[0][0].is_mapped:
            readback_buffer, expected_count = self._pending_readbacks.popleft()
            with readback_buffer.map_array() as data:
                # The counter wraps around, so the sign of the 32-bit difference decides.
                self.has_failed = (int(data.view(np.uint32)[0]) - expected_count) % 2**32 >= 2**31
