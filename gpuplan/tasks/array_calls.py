"""Runs an array spec on host or device arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from executors.interface import Array, ExecutableProtocol
from executors.runtime.device_arrays import DeviceArray
from executors.runtime.executable import Executable
from gpuplan.inputs import arrays
from gpuplan.runtime.executable_cache import CacheEntry, ExecutableCache
from gpuplan.tasks.size_ranges import GraphSelector
from specs.checkpoints.checkpoint import Checkpoint
from specs.ir.graph import NUMPY_DTYPES
from specs.ir.row_padding import ROW_COUNT_INPUT
from specs.parser.syntax_tree import Spec
from specs.support.errors import UserError

HostOrDeviceArrays = Mapping[str, Array | DeviceArray]


class ArrayRunner:
    def __init__(self, spec: Spec, checkpoint: Checkpoint | None, executable_cache: ExecutableCache) -> None:
        self._spec = spec
        self._executable_cache = executable_cache
        self._input_dtypes = {
            name: np.dtype(np.complex64 if declaration.is_complex else NUMPY_DTYPES[declaration.dtype])
            for name, declaration in spec.inputs.items()
        }
        self._graphs = GraphSelector(spec, checkpoint, executable_cache)

    def run_to_host(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        entry, input_arrays = self._prepare_call(inputs)
        return _join_complex_outputs(entry, _run_to_host(entry, input_arrays))

    def run_on_device(self, inputs: Mapping[str, Any]) -> HostOrDeviceArrays:
        """Return device arrays, or host arrays if the device is NumPy or the call needs row chunks."""
        entry, input_arrays = self._prepare_call(inputs)
        if isinstance(entry.executable, Executable) and not entry.row_chunks:
            return _join_complex_outputs(entry, entry.executable.run_on_device(input_arrays))
        return _join_complex_outputs(entry, _run_to_host(entry, input_arrays))

    def to_device(self, values: Any) -> Array | DeviceArray:
        device = self._executable_cache.device
        if isinstance(values, DeviceArray) and self._is_on_device(values):
            return values
        if np.iscomplexobj(values) if hasattr(values, "dtype") else isinstance(values, complex):
            return _view_as_complex(self.to_device(arrays.split_complex_values("the array", values)))
        array = arrays.cast_to_spec_dtype(values)
        if device is None:
            return array.copy()
        if 4 * array.size > device.gpu.limits.binding_bytes:
            raise UserError(
                f"the array needs {array.size / 2**18:,.0f} MiB, and {device.gpu.adapter.name} binds at most "
                f"{device.gpu.limits.binding_bytes >> 20:,} MiB; split it, or pass it as a host array"
            )
        return DeviceArray.from_numpy(device.gpu, array)

    def wait_until_idle(self) -> None:
        if device := self._executable_cache.device:
            device.gpu.queue.wait_until_idle()

    def _prepare_call(self, inputs: Mapping[str, Any]) -> tuple[CacheEntry, HostOrDeviceArrays]:
        """Validate and cast `inputs`. Return the cache entry for their shapes, and the cast arrays."""
        if inputs.keys() != self._input_dtypes.keys():
            arrays.validate_input_names(self._spec, inputs)
        input_arrays: dict[str, Array | DeviceArray] = {}
        for name, dtype in self._input_dtypes.items():
            value = inputs[name]
            if not (isinstance(value, DeviceArray) and value.dtype == dtype and self._is_on_device(value)):
                value = arrays.cast_input(name, value, self._spec.inputs[name])
            elif dtype.kind == "c":
                value = value.view_as_real()
            input_arrays[name] = value
        entry, row_count = self._graphs.select_entry(tuple([array.shape for array in input_arrays.values()]))
        if row_count:
            input_arrays[ROW_COUNT_INPUT] = np.array(row_count, np.int32)
        return entry, input_arrays

    def _is_on_device(self, array: DeviceArray) -> bool:
        device = self._executable_cache.device
        return device is not None and array.gpu is device.gpu


def _run_to_host(entry: CacheEntry, inputs: HostOrDeviceArrays) -> dict[str, Array]:
    executable: ExecutableProtocol = entry.executable
    if not isinstance(executable, Executable):
        return executable.submit({name: np.asarray(array) for name, array in inputs.items()}).result()
    if entry.row_chunks:
        host_inputs = {name: np.asarray(array) for name, array in inputs.items()}
        return entry.row_chunks.run_chunks(host_inputs, executable.run_to_host)
    return executable.run_to_host(inputs)


def _view_as_complex(pairs: Array | DeviceArray) -> Array | DeviceArray:
    return pairs.view_as_complex() if isinstance(pairs, DeviceArray) else arrays.join_complex_values(pairs)


def _join_complex_outputs(entry: CacheEntry, outputs: dict[str, Any]) -> dict[str, Any]:
    if not (complex_names := entry.graph.complex_outputs):
        return outputs
    return {name: _view_as_complex(array) if name in complex_names else array for name, array in outputs.items()}
