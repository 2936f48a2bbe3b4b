"""The timing interface of calibration and tuning, which receive a `BenchmarkTimer` and never access a device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from planner.plan.physical_plan import Buffer, Dispatch, Plan


class BenchmarkCase(NamedTuple):
    """Dispatches that are timed together. Buffers without `buffer_contents` hold arbitrary small numbers."""

    name: str  # identifies the dispatches; the part before the first space identifies the computation
    dispatches: Sequence[Dispatch]
    buffers: Sequence[Buffer]
    buffer_contents: Mapping[int, np.ndarray[Any, Any]]

    @staticmethod
    def from_plan(name: str, plan: Plan, inputs: Mapping[str, np.ndarray[Any, Any]]) -> "BenchmarkCase":
        contents = {index: inputs[input_name] for input_name, index in plan.inputs.items() if input_name in inputs}
        dispatches = [dispatch._replace(values=()) for dispatch in plan.dispatches]
        return BenchmarkCase(name, dispatches, [Buffer(buffer.kind, buffer.bytes) for buffer in plan.buffers], contents)

    @staticmethod
    def concatenate_cases(cases: "Sequence[BenchmarkCase]") -> "BenchmarkCase":
        dispatches: list[Dispatch] = []
        buffers: list[Buffer] = []
        contents: dict[int, np.ndarray[Any, Any]] = {}
        for case in cases:
            index_offset = len(buffers)
            dispatches += [
                dispatch._replace(buffer_indices=tuple(index_offset + index for index in dispatch.buffer_indices))
                for dispatch in case.dispatches
            ]
            contents |= {index_offset + index: content for index, content in case.buffer_contents.items()}
            buffers += case.buffers
        return BenchmarkCase("+".join(case.name for case in cases), dispatches, buffers, contents)


class BenchmarkTimer(Protocol):
    def __call__(self, cases: Sequence[BenchmarkCase], duration_seconds: float, /) -> list[float]:
        """Time rounds of all `cases` for about `duration_seconds`. Return each one's lower quartile in microseconds.

        The time of a case that fails to compile is NaN.
        """
