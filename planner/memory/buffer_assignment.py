"""Assigns a buffer to every value. A scratch buffer is reused after the last dispatch that binds its value."""

from collections.abc import Collection, Sequence
from functools import cache

from planner.codegen.templating import indent_wgsl, render_template
from planner.layouts.quantization_formats import QUANT_BLOCK_SIZE, QUANT_FORMATS
from planner.layouts.storage import get_plane_bytes, get_storage_bytes, get_storage_format
from planner.plan.physical_plan import Buffer, RepackKernel
from specs.ir.graph import Node
from specs.ir.op_definitions import STATEFUL_OPS, UPLOADED_OPS
from specs.ir.opcodes import Op

REPACK_THREADS = 64
# maximum ratio of a reused buffer's size to its value's size, which keeps large buffers free for large values
MAX_REUSE_SIZE_RATIO = 4

BufferKey = object  # a Node, the status buffer, or the (range index, ScratchBuffer) of a kernel's private buffer


def get_persistent_buffer(node: Node) -> Buffer | None:
    """Return the buffer of `node` if it outlives one run, or None for a scratch value."""
    size_bytes, storage_format = get_storage_bytes(node), get_storage_format(node)
    if node.op in UPLOADED_OPS:
        repack = _create_repack_kernel(storage_format, node.size) if storage_format in QUANT_FORMATS else None
        return Buffer("weights", size_bytes, node, node, storage_format, repack)
    if node.op in STATEFUL_OPS:
        # Caches and recurrent state are shared across batch sizes. A spec's declared state is separate per shape.
        return Buffer(
            "state",
            size_bytes,
            node if node.op is Op.STATE else (type(node.attributes), node.attributes, size_bytes),
            None,
            storage_format,
        )
    return Buffer("inputs", size_bytes) if node.op is Op.INPUT else None


def assign_buffers(
    dispatch_bindings: Sequence[Sequence[tuple[BufferKey, int]]],
    state_nodes: Collection[Node],
    result_nodes: Collection[Node],
    unshared_keys: Collection[BufferKey] = (),
    loop_ranges: Sequence[range] = (),
) -> tuple[list[Buffer], dict[BufferKey, int]]:
    """Return the buffers, and the buffer index of each key.

    `dispatch_bindings` lists each dispatch's keys with their sizes in bytes. `state_nodes` get a buffer even if no
    dispatch binds them, `result_nodes` stay live after the last dispatch, and `unshared_keys` get dedicated buffers. A
    value that enters one of `loop_ranges` stays live, because that range of dispatches repeats.
    """
    never_freed_keys: set[BufferKey] = {*result_nodes, *unshared_keys}
    for loop_range in loop_ranges:
        earlier_keys = {key for bindings in dispatch_bindings[: loop_range.start] for key, _ in bindings}
        never_freed_keys.update(
            key for dispatch_index in loop_range for key, _ in dispatch_bindings[dispatch_index] if key in earlier_keys
        )
    last_use_indices = {
        key: dispatch_index for dispatch_index, bindings in enumerate(dispatch_bindings) for key, _ in bindings
    }
    buffers: list[Buffer] = []
    buffer_indices: dict[BufferKey, int] = {}
    free_indices: list[int] = []
    for dispatch_index, bindings in enumerate(
        [*dispatch_bindings, [(node, get_storage_bytes(node)) for node in state_nodes]]
    ):
        for key, size_bytes in bindings:
            if key in buffer_indices:
                continue
            buffer = get_persistent_buffer(key) if isinstance(key, Node) else None
            buffer = Buffer("scratch", size_bytes) if key in unshared_keys else buffer
            reusable_indices = (
                []
                if buffer
                else [
                    free_index
                    for free_index in free_indices
                    if size_bytes <= buffers[free_index].bytes <= size_bytes * MAX_REUSE_SIZE_RATIO
                ]
            )
            if reusable_indices:
                buffer_indices[key] = min(reusable_indices, key=lambda free_index: buffers[free_index].bytes)
                free_indices.remove(buffer_indices[key])
            else:
                buffer_indices[key] = len(buffers)
                buffers.append(buffer or Buffer("scratch", size_bytes))
        for key, _ in bindings:
            if (
                last_use_indices.get(key) == dispatch_index
                and key not in never_freed_keys
                and buffers[buffer_indices[key]].kind == "scratch"
            ):
                free_indices.append(buffer_indices[key])
    return buffers, buffer_indices


@cache
def _render_repack_source(format_name: str) -> str:
    return indent_wgsl(
        render_template("memory/repack", quant_format=QUANT_FORMATS[format_name], threads=REPACK_THREADS)
    )


@cache
def _create_repack_kernel(format_name: str, element_count: int) -> RepackKernel:
    quant_format = QUANT_FORMATS[format_name]
    plane_words = [get_plane_bytes(plane, element_count) // 4 for plane in quant_format.planes]
    offsets = tuple(len(quant_format.table) // 4 + sum(plane_words[:index]) for index in range(len(plane_words)))
    # A chunk is a multiple of four file blocks, because a word of a plane can hold the fields of that many.
    return RepackKernel(
        _render_repack_source(format_name),
        quant_format.table,
        offsets,
        4 * quant_format.file_block_bytes,
        4 * quant_format.file_block_size // QUANT_BLOCK_SIZE,
        REPACK_THREADS,
    )
