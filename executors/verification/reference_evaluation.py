"""Evaluates graphs on NumPy one op at a time. Weights are not cached, and are dequantized in blocks of rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from executors.interface import Array
from executors.reference.interpreter import ReferenceInterpreter, evaluate_topologically
from specs.checkpoints.checkpoint import CheckpointTensor
from specs.checkpoints.quantized import slice_flat
from specs.ir import loops
from specs.ir.attributes import KVCacheAttributes, NameAttributes, WeightAttributes
from specs.ir.graph import NUMPY_DTYPES, Node, create_node
from specs.ir.opcodes import Op

ROW_BLOCK_ELEMENTS = 1 << 22  # weight elements that are dequantized at once


def apply_op(node: Node, args: Sequence[Array], float_dtype: str = "float32") -> Array:
    """Apply the op of `node` to `args` without quantization. Caches and state start as zeros."""
    placeholders = tuple(
        create_node(Op.INPUT, (), arg.shape, arg.dtype, NameAttributes(f"operand {index}"))
        for index, arg in enumerate(node.args)
    )
    attributes = node.attributes
    if isinstance(attributes, KVCacheAttributes):
        attributes = attributes._replace(format="F32")
    operation = create_node(node.op, placeholders, node.shape, node.dtype, attributes)
    (result,) = ReferenceInterpreter(float_dtype, runs_checks=False).evaluate_nodes(
        [operation], dict(zip(placeholders, args, strict=True))
    )
    with np.errstate(over="ignore"):
        return result.astype(float_dtype, copy=False) if node.dtype == "f32" else result


def find_streamed_weight_index(node: Node) -> int | None:
    """Return the index of the argument that is a weight read by whole rows, and thus can be streamed, or None."""
    weight_index = 1 if node.op is Op.MATMUL else 0 if node.op is Op.GATHER and node.axis == 0 else None
    if (
        weight_index is None
        or not node.size
        or (weight := node.args[weight_index]).op is not Op.WEIGHT
        or not weight.size
    ):
        return None
    return weight_index if len(weight.shape) == 2 and weight.shape[1:] == weight.tensor.shape[1:] else None


def iterate_row_blocks(weight: Node) -> Iterator[Array]:
    """Yield the dequantized rows of `weight`, in blocks of about `ROW_BLOCK_ELEMENTS` elements."""
    block_row_count = max(1, ROW_BLOCK_ELEMENTS // weight.shape[1])
    for first_row in range(0, weight.shape[0], block_row_count):
        yield _read_weight_rows(weight, first_row, min(block_row_count, weight.shape[0] - first_row))


def _read_weight_rows(weight: Node, first_row: int, row_count: int) -> Array:
    (tensor, row_offset), row_length = weight.get_attributes(WeightAttributes), weight.shape[1]
    assert isinstance(tensor, CheckpointTensor)
    tensor_slice = slice_flat(
        tensor, (row_offset + first_row) * row_length, (row_offset + first_row + row_count) * row_length
    )
    with np.errstate(all="ignore"):
        return np.asarray(replace(tensor_slice, shape=(row_count, row_length)).read_values())


def gather_weight_rows(weight: Node, row_indices: Array) -> Array:
    """Return the rows of `weight` at `row_indices`, dequantizing only those rows."""
    row_count = weight.shape[0]
    unique_rows, inverse_indices = np.unique(
        np.where(row_indices < 0, row_indices + row_count, row_indices).clip(0, row_count - 1), return_inverse=True
    )
    rows = np.concatenate([_read_weight_rows(weight, int(row), 1) for row in unique_rows])
    return rows[inverse_indices.reshape(row_indices.shape)]


def get_cache_input_name(cache: Node) -> str:
    """Return the name under which `evaluate_streaming` takes the contents of an encoder cache."""
    return f"encoder cache {cache.get_attributes(KVCacheAttributes).cache_index}"


def evaluate_streaming(roots: Sequence[Node], inputs: Mapping[str, Array], float_dtype: str) -> list[Array]:
    """Return the values of `roots`. To bound memory use, a leaf such as a weight is recomputed for each user."""

    def evaluate_leaf(node: Node) -> Array:
        if node.op is Op.ENCODER_CACHE:
            return inputs[get_cache_input_name(node)]
        if node.op is Op.INPUT:
            return np.asarray(inputs[node.name], NUMPY_DTYPES[node.dtype])
        return apply_op(node, [], float_dtype)

    def evaluate_node(node: Node, values: Mapping[Node, Array]) -> Array:
        weight_index = find_streamed_weight_index(node)
        args = [
            values[arg] if arg.args else evaluate_leaf(arg)
            for index, arg in enumerate(loops.get_node_dependencies(node))
            if index != weight_index
        ]
        if node.op is Op.LOOP:
            return ReferenceInterpreter(float_dtype, runs_checks=False).run_loop(node, args)
        if weight_index is None:
            return apply_op(node, args, float_dtype) if args else evaluate_leaf(node)
        if node.op is Op.GATHER:
            return gather_weight_rows(node.args[0], args[0]).astype(float_dtype)
        x = args[0].astype(float_dtype, copy=False)
        return np.concatenate([x @ rows.T for rows in iterate_row_blocks(node.args[1])], axis=1)

    return evaluate_topologically(
        roots, {}, evaluate_node, lambda node: tuple(arg for arg in loops.get_node_dependencies(node) if arg.args)
    )
