"""The storage format and size of a value in a buffer."""

import math
from collections.abc import Container

from planner.layouts.quantization_formats import (
    INTEGER_FORMATS,
    QUANT_BLOCK_SIZE,
    QUANT_FORMATS,
    BlockField,
    QuantFormat,
)
from specs.ir import builders
from specs.ir.attributes import KVCacheAttributes, SliceAttributes
from specs.ir.graph import ConstantAttributes, Node, strip_reshapes
from specs.ir.op_definitions import CACHE_OPS, MATERIALIZED_OPS, VIEW_OPS
from specs.ir.opcodes import Op
from specs.support.integers import round_up

ACTIVATION_QUANT_FORMAT = "int8"  # the format of quantized activations
ACTIVATION_BLOCK_SIZE = 16  # values per scale: half the divergence of llama.cpp's 32, for about 1% more time
CACHE_VECTOR_WIDTH = 8  # cache elements that one thread loads or stores
ELEMENT_BYTES = {
    "F32": 4.0,
    "F16": 2.0,
    "BF16": 2.0,
    "I32": 4.0,
    "U32": 4.0,
    "I8": 1.0,
    ACTIVATION_QUANT_FORMAT: 1 + 8 / ACTIVATION_BLOCK_SIZE,
} | {format_name: quant_format.block_bytes / QUANT_BLOCK_SIZE for format_name, quant_format in QUANT_FORMATS.items()}


def get_storage_format(node: Node) -> str:
    """Return the name of the format in which a buffer stores `node`: a key of `ELEMENT_BYTES`."""
    if node.op is Op.WEIGHT:
        # Any other format that the gguf package can dequantize is stored dequantized.
        format_name = node.tensor.format
        return format_name if format_name in QUANT_FORMATS or format_name in ("F16", "BF16") else "F32"
    if node.op is Op.CONSTANT:
        source = node.get_attributes(ConstantAttributes).expression
        while source.op in VIEW_OPS:
            source = source.args[0]
        if source.op is Op.WEIGHT:
            return get_storage_format(source)
    if node.op in CACHE_OPS:
        return node.get_attributes(KVCacheAttributes).format
    if node.op is Op.QUANTIZE_ACTIVATIONS:
        return ACTIVATION_QUANT_FORMAT
    return "I32" if node.dtype == "bool" else node.dtype.upper()


def gather_matrices(stack: Node, indices: Node) -> Node:
    """Return `stack[indices]` in a form that is never materialized: matmuls read the selected matrices in place."""
    return builders.gather(builders.reshape(stack, (stack.shape[0], 1, *stack.shape[1:])), indices, 0)


def is_matrix_gather(node: Node) -> bool:
    """Return whether `node` is a gather in the form that `gather_matrices` builds."""
    if node.op is not Op.GATHER or node.axis != 0:
        return False
    stack = node.args[0]
    return len(stack.shape) == 4 and stack.shape[1] == 1 and strip_reshapes(stack).op in MATERIALIZED_OPS


def find_chunk_source(matrix: Node, chunk_size: int, materialized: Container[Node] = ()) -> Node | None:
    """Return the node that `matrix` is a view of, if each `chunk_size` elements of a row are an aligned chunk of it."""
    if matrix.shape[-1] % chunk_size:
        return None
    while matrix not in materialized and (matrix.op in VIEW_OPS or is_matrix_gather(matrix)):
        permutes_rows = matrix.op is Op.GATHER or (
            matrix.op is Op.TRANSPOSE and matrix.permutation[-1] == len(matrix.shape) - 1
        )
        if matrix.op is not Op.RESHAPE and not (permutes_rows and matrix.shape[-1] % chunk_size == 0):
            return None
        matrix = matrix.args[0]
    return matrix


def preserves_chunks(view: Node, chunk_size: int) -> bool:
    """Return whether `view` only moves aligned chunks of `chunk_size` elements, or replaces them with zeros."""
    if view.op is Op.RESHAPE:
        return True
    source_shape, view_shape = view.args[0].shape, view.shape
    if view.op is Op.TRANSPOSE:
        is_axis_unchanged = [axis == source_axis for axis, source_axis in enumerate(view.permutation)]
    elif view.op is Op.SLICE:
        steps = view.get_attributes(SliceAttributes).steps
        is_axis_unchanged = [
            source_length == view_length and step == 1
            for source_length, view_length, step in zip(source_shape, view_shape, steps, strict=True)
        ]
    elif view.op is Op.WINDOW:
        is_axis_unchanged = [axis > view.axis for axis in range(len(source_shape))]
    else:
        is_axis_unchanged = [
            source_length == view_length
            for source_length, view_length in zip(
                source_shape, view_shape[len(view_shape) - len(source_shape) :], strict=True
            )
        ]
    first_unchanged_axis = max(
        (axis + 1 for axis, is_unchanged in enumerate(is_axis_unchanged) if not is_unchanged), default=0
    )
    return math.prod(source_shape[first_unchanged_axis:]) % chunk_size == 0


def get_quant_format(matrix: Node, materialized: Container[Node] = ()) -> QuantFormat | None:
    """Return the format of `matrix` if its rows are whole blocks of a weight's integer codes, else None."""
    source = find_chunk_source(matrix, QUANT_BLOCK_SIZE, materialized)
    return INTEGER_FORMATS.get(get_storage_format(source)) if source and source.op is Op.WEIGHT else None


def _align_bytes(byte_count: float) -> int:
    return round_up(math.ceil(byte_count), 16)


def get_plane_bytes(plane: BlockField, element_count: int) -> int:
    return _align_bytes(element_count // plane.group_size * plane.bits / 8)


def get_storage_bytes(node: Node) -> int:
    """Return the buffer size of `node`, padded so that kernels can read 16 bytes at a time."""
    format_name = get_storage_format(node)
    if quant_format := QUANT_FORMATS.get(format_name):
        return len(quant_format.table) + sum(get_plane_bytes(plane, node.size) for plane in quant_format.planes)
    element_count = node.size
    if isinstance(node.attributes, KVCacheAttributes):
        element_count = node.attributes.kv_slot_count * node.size // node.shape[0]
    return max(16, _align_bytes(element_count * ELEMENT_BYTES[format_name]))
