"""Runs part of a plan, and reads graph values back from its buffers."""

import numpy as np

from executors.interface import Array
from executors.reference import int8_cache
from executors.runtime.conditional_loops import LoopRecorder
from executors.runtime.device_arrays import from_buffer_data
from executors.runtime.executable import Executable
from executors.runtime.submission import split_into_submissions
from planner.layouts.storage import ACTIVATION_BLOCK_SIZE, ACTIVATION_QUANT_FORMAT, get_storage_format
from planner.plan.physical_plan import Plan
from specs.ir.attributes import KVCacheAttributes
from specs.ir.graph import NUMPY_DTYPES, Node
from specs.ir.op_definitions import CACHE_OPS
from specs.ir.opcodes import Op

CACHE_DTYPES = {"F32": np.float32, "F16": np.float16, "I8": np.int8}


def run_dispatches(executable: Executable, order_indices: range) -> None:
    """Submit the dispatches at `order_indices` of `plan.schedule.order`, and complete the loops that end there."""
    plan = executable.plan
    LoopRecorder(executable.gpu, plan, executable.fixed_buffers).record_range(
        order_indices,
        lambda index_range: split_into_submissions(
            plan, executable.bound_dispatches, plan.schedule.order[index_range.start : index_range.stop]
        ),
    )
    executable.gpu.queue.submit()


def read_value(executable: Executable, buffer_index: int, node: Node) -> Array:
    """Read `node` from the buffer at `buffer_index`. As in the reference, a cache node is the whole cache."""
    data, storage_format = executable.gpu.read_buffer(executable.buffers[buffer_index]), get_storage_format(node)
    if storage_format == ACTIVATION_QUANT_FORMAT:
        return _dequantize_activations(data, node.size).reshape(node.shape)
    if node.op in CACHE_OPS:
        element_count = node.get_attributes(KVCacheAttributes).kv_slot_count * node.size // node.shape[0]
        values = data.view(CACHE_DTYPES[storage_format])[:element_count]
        values = int8_cache.dequantize_kv(values) if storage_format == "I8" else values
        return values.astype(np.float32).reshape(-1, *node.shape[1:])
    return from_buffer_data(data, node.shape, np.dtype(NUMPY_DTYPES[node.dtype]))


def find_cache_buffers(plan: Plan, op: Op) -> dict[Node, int]:
    """Return the buffer index of each cache of `plan` whose node has `op`."""
    return {
        node: index
        for dispatch in plan.dispatches
        for node, index in zip(dispatch.values, dispatch.buffer_indices, strict=True)
        if node and node.op is op
    }


def randomize_encoder_caches(executable: Executable) -> dict[Node, Array]:
    """Fill the encoder caches of `executable` with seeded random values, and return their contents."""
    rng, contents = np.random.default_rng(0), {}
    for node, index in find_cache_buffers(executable.plan, Op.ENCODER_CACHE).items():
        cache = node.get_attributes(KVCacheAttributes)
        values = rng.standard_normal((cache.kv_slot_count, *node.shape[1:]), np.float32)
        data = int8_cache.quantize_kv(values) if cache.format == "I8" else values.astype(CACHE_DTYPES[cache.format])
        executable.gpu.queue.write_buffer(executable.buffers[index], data)
        contents[node] = read_value(executable, index, node)
    return contents


def _dequantize_activations(data: Array, element_count: int) -> Array:
    """Return the f32 values of `data`.

    Its layout is that of activation_quantization.wgsl: even blocks' codes, odd blocks' codes, (scale, sum) pairs.
    """
    codes = (
        data[:element_count]
        .view(np.int8)
        .reshape(2, -1, ACTIVATION_BLOCK_SIZE)
        .transpose(1, 0, 2)
        .reshape(-1, ACTIVATION_BLOCK_SIZE)
    )
    scales = data[element_count:].view(np.float32)[: 2 * len(codes) : 2]
    with np.errstate(all="ignore"):
        return np.asarray(codes * scales[:, None])
