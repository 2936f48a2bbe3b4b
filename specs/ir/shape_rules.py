"""The shape rules that op_definitions.py assigns to ops. Each returns whether a node's shape is valid.

A rule is a predicate because the operands do not determine every shape: that of a reshape or a slice is a free choice.
"""

import math

from specs.ir.attributes import (
    KeySelectionAttributes,
    LoopResultAttributes,
    PadAttributes,
    SliceAttributes,
    WeightAttributes,
)
from specs.ir.graph import ConstantAttributes, Node, Shape


def _replace_axis(shape: Shape, axis: int, *lengths: int) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def is_broadcastable(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(length in (1, target_length) for length, target_length in pairs)


def is_any_shape(node: Node) -> bool:
    return True


def is_scalar(node: Node) -> bool:
    return not node.shape


def is_vector(node: Node) -> bool:
    return len(node.shape) == 1


def has_first_operand_shape(node: Node) -> bool:
    return node.shape == node.args[0].shape


def is_valid_weight(node: Node) -> bool:
    tensor, first_row = node.get_attributes(WeightAttributes)
    first_element = first_row * math.prod(node.shape[1:])
    return first_element + node.size <= math.prod(tensor.shape)


def is_valid_constant(node: Node) -> bool:
    return node.shape == node.get_attributes(ConstantAttributes).expression.shape


def is_valid_broadcast(node: Node) -> bool:
    return all(is_broadcastable(arg.shape, node.shape) for arg in node.args)


def is_valid_elementwise(node: Node) -> bool:
    """Return whether the shape is exactly the broadcast of the operands' shapes."""
    return is_valid_broadcast(node) and all(
        any(len(arg.shape) >= -axis and arg.shape[axis] == node.shape[axis] for arg in node.args)
        for axis in range(-len(node.shape), 0)
    )


def is_valid_reshape(node: Node) -> bool:
    return node.size == node.args[0].size


def is_valid_transpose(node: Node) -> bool:
    source_shape = node.args[0].shape
    is_permutation = sorted(node.permutation) == list(range(len(source_shape)))
    return is_permutation and node.shape == tuple(source_shape[axis] for axis in node.permutation)


def is_valid_slice(node: Node) -> bool:
    axes = zip(*node.get_attributes(SliceAttributes), node.shape, node.args[0].shape, strict=True)
    return all(
        0 <= start < source_length and 0 <= start + step * (length - 1) < source_length
        for start, step, length, source_length in axes
    )


def is_valid_pad(node: Node) -> bool:
    (axis, before, _), source_shape = node.get_attributes(PadAttributes), node.args[0].shape
    length = node.shape[axis]
    return node.shape == _replace_axis(source_shape, axis, length) and 0 <= before <= length - source_shape[axis]


def is_valid_window(node: Node) -> bool:
    source_shape, window_length = node.args[0].shape, node.shape[node.axis + 1]
    window_count = source_shape[node.axis] - window_length + 1
    return node.shape == _replace_axis(source_shape, node.axis, window_count, window_length)


def is_valid_concatenation(node: Node) -> bool:
    length = sum(part.shape[node.axis] for part in node.args)
    return all(node.shape == _replace_axis(part.shape, node.axis, length) for part in node.args)


def is_valid_gather(node: Node) -> bool:
    table, indices = node.args
    return node.shape == _replace_axis(table.shape, node.axis, *indices.shape)


def is_valid_reduction(node: Node) -> bool:
    return bool(node.args[0].shape) and node.shape == node.args[0].shape[:-1]


def is_valid_segment_reduction(node: Node) -> bool:
    offsets, *_, data = node.args
    return offsets.shape == (node.shape[-1] + 1,) and node.shape[:-1] == data.shape[:-1]


def is_valid_fft(node: Node) -> bool:
    return len(node.shape) > 1 and all(node.shape == (*part.shape, 2) for part in node.args)


def is_valid_scatter(node: Node) -> bool:
    indices, updates = node.args
    return len(node.shape) == 2 and updates.shape == (*indices.shape, node.shape[1])


def is_valid_loop(node: Node) -> bool:
    variable_count, remainder = divmod(len(node.args), 3)
    shapes = [arg.shape for arg in node.args]
    return not node.shape and not remainder and shapes == shapes[:variable_count] * 3


def is_valid_loop_result(node: Node) -> bool:
    return node.shape == node.args[0].args[node.get_attributes(LoopResultAttributes).variable_index].shape


def is_valid_matmul(node: Node) -> bool:
    x, w = node.args
    row_count, reduction_length = x.shape
    has_equal_batches = len(w.shape) == 2 or (len(w.shape) == 3 and row_count % max(1, w.shape[0]) == 0)
    return has_equal_batches and w.shape[-1] == reduction_length and node.shape == (row_count, w.shape[-2])


def is_valid_kv_cache(node: Node) -> bool:
    rows, slot_mapping = node.args
    return node.shape == rows.shape and slot_mapping.shape == rows.shape[:1]


def is_valid_attention(node: Node) -> bool:
    query, key, value = node.args[:3]
    (_, head_count, head_size), (_, kv_head_count, key_size) = query.shape, key.shape
    has_valid_values = key.shape[:2] == value.shape[:2] and node.shape[2] <= value.shape[2]  # a prefix may be read
    has_valid_heads = head_size == key_size and head_count % kv_head_count == 0
    return node.shape[:2] == query.shape[:2] and has_valid_values and has_valid_heads


def is_valid_batched_attention(node: Node) -> bool:
    query, key, _, lengths = node.args[:4]
    (sequence_count,) = lengths.shape
    return is_valid_attention(node) and query.shape[0] % sequence_count == key.shape[0] % sequence_count == 0


def is_valid_paged_attention(node: Node) -> bool:
    query, key_cache, _, positions, sequence_indices, page_table = node.args[:6]
    has_row_per_token = positions.shape == sequence_indices.shape == query.shape[:1]
    has_row_per_token &= not key_cache.args or key_cache.shape[0] == query.shape[0]  # an encoder cache has no operands
    return is_valid_attention(node) and has_row_per_token and len(page_table.shape) == 2


def is_valid_key_selection(node: Node) -> bool:
    (token_count, _, head_size), key_cache = node.args[0].shape, node.args[1]
    block_size, block_count = node.get_attributes(KeySelectionAttributes)
    has_valid_keys = key_cache.shape == (token_count, 1, head_size)
    return has_valid_keys and node.shape == (token_count, (block_count + 1) * block_size - 1)


def is_valid_recent(node: Node) -> bool:
    rows, state, state_indices = node.args
    return (
        node.shape == (*rows.shape, state.shape[-1] + 1)
        and state.shape[1:-1] == rows.shape[1:]
        and state_indices.shape == (rows.shape[0], 3)
    )


def is_valid_recurrence(node: Node) -> bool:
    query, key, value, decay, *rates, _, state_indices = node.args
    token_count, head_count, _ = node.shape
    per_head_shape = (token_count, head_count)
    return (
        node.shape == value.shape
        and query.shape == key.shape
        and decay.shape in (per_head_shape, (*per_head_shape, key.shape[2]))
        and all(rate.shape == per_head_shape for rate in rates)
        and state_indices.shape == (token_count, 3)
    )


def is_valid_sample(node: Node) -> bool:
    return all(len(arg.shape) == 2 and node.shape == arg.shape[:1] for arg in node.args)
