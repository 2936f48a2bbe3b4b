"""Copies a run's outputs to readback buffers, and reads them on the host."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from executors.interface import Array
from executors.runtime.bindings import BufferMap
from executors.runtime.device_arrays import read_back_array
from executors.webgpu.device import Gpu
from executors.webgpu.native import CopyCommand, StagingBuffer
from planner.plan.physical_plan import Plan
from specs.ir.graph import NUMPY_DTYPES, Shape

MAX_IN_FLIGHT_RUNS = 8  # unread runs per executable; a further run first reads the oldest

ReadbackBuffers = dict[str, StagingBuffer]  # by output name; an empty output has none

OutputTypes = dict[str, tuple[Shape, np.dtype[Any]]]


@dataclass(eq=False, slots=True)
class Readback:
    """The outputs of one submission: in `buffers` until they are read, and in `outputs` afterwards."""

    buffers: ReadbackBuffers
    step_count: int
    output_types: OutputTypes
    outputs: dict[str, Array] | None = None


class OutputReader:
    """Owns the readback buffers of one executable. Each has capacity for `max_step_count` runs."""

    def __init__(self, gpu: Gpu, plan: Plan, max_step_count: int) -> None:
        self._gpu = gpu
        self._plan = plan
        self._max_step_count = max_step_count
        self._output_types: OutputTypes = {
            name: (node.shape, np.dtype(NUMPY_DTYPES[node.dtype]))
            for name, node in plan.graph.outputs.items()
            if name in plan.outputs or not node.size  # the others write caches
        }
        self._free_buffers: list[ReadbackBuffers] = []
        self._in_flight: deque[Readback] = deque()

    def get_output_types(self, row_count: int | None) -> OutputTypes:
        """Return the shape and dtype of each output, for `row_count` rows, or for the full capacity if it is None."""
        dynamic_rows = self._plan.graph.dynamic_rows
        if row_count is None or not dynamic_rows:
            return self._output_types
        output_types = dict(self._output_types)
        for name in dynamic_rows.outputs.intersection(output_types):
            (length, *inner_shape), dtype = output_types[name]
            output_types[name] = (length // dynamic_rows.capacity * row_count, *inner_shape), dtype
        return output_types

    def acquire_buffers(self) -> ReadbackBuffers:
        """Return unmapped buffers. An interrupted run never releases its buffers, which may still be mapped."""
        if len(self._in_flight) == MAX_IN_FLIGHT_RUNS:
            self.read_outputs(self._in_flight[0])
        if self._free_buffers:
            return self._free_buffers.pop()
        return {
            name: self._gpu.create_staging_buffer(4 * self._max_step_count * self._plan.graph.outputs[name].size)
            for name in self._plan.outputs
        }

    def release_buffers(self, buffers: ReadbackBuffers) -> None:
        self._free_buffers.append(buffers)

    def record_copies(self, io_buffers: BufferMap, buffers: ReadbackBuffers, output_types: OutputTypes) -> None:
        """Record the copies from the outputs in `io_buffers` to `buffers`."""
        self._gpu.queue.copy_buffers(
            [
                CopyCommand(io_buffers[index], buffers[name].buffer, 4 * math.prod(output_types[name][0]))
                for name, index in self._plan.outputs.items()
            ]
        )

    def start_readback(self, buffers: ReadbackBuffers, step_count: int, output_types: OutputTypes) -> Readback:
        for buffer in buffers.values():
            buffer.map_async()
        self._in_flight.append(readback := Readback(buffers, step_count, output_types))
        return readback

    def read_outputs(self, readback: Readback) -> dict[str, Array]:
        """Wait for `readback` and return its outputs. Multi-step outputs are concatenated along axis 0."""
        if readback.outputs is None:
            self._in_flight.remove(readback)
            buffers, step_count, outputs = readback.buffers, readback.step_count, {}
            for name, (step_shape, dtype) in readback.output_types.items():
                shape = step_shape if step_count == 1 else (step_count * step_shape[0], *step_shape[1:])
                outputs[name] = (
                    read_back_array(buffers[name], shape, dtype) if name in buffers else np.zeros(shape, dtype)
                )
            readback.outputs = outputs
            self.release_buffers(buffers)
        return readback.outputs
