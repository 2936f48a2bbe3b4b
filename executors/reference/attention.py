"""Attention on NumPy, one token at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from executors.interface import Array
from specs.ir.attributes import KeySelectionAttributes
from specs.ir.batch_metadata import PAGE_SIZE
from specs.ir.graph import AttentionAttributes, Node
from specs.ir.op_definitions import get_captured_arrays, get_last_keys, get_selection, name_operands
from specs.ir.opcodes import Op

INITIAL_MAX_SCORE = -1e30  # lower scores are masked, and a query whose keys are all masked gives zeros

NodeEvaluator = Callable[[Iterable[Node], Mapping[Node, Array]], list[Array]]  # from roots and known values


class QueryKeys(NamedTuple):
    """The keys that one query token may attend to, before the score function masks any."""

    query_position: int
    key_positions: Array
    key_rows: Array  # in the key and value operands

    def create_score_indices(self, head_count: int) -> list[Array]:
        """Return the head, query and key arguments of a score function, which broadcast to [heads, keys]."""
        indices = np.arange(head_count)[:, None], self.query_position, self.key_positions
        return [np.asarray(index, np.int32) for index in indices]


def iterate_query_keys(node: Node, args: Sequence[Array]) -> Iterator[QueryKeys]:
    """Yield the keys of each query token of the attention op `node`, given the values `args` of its operands."""
    attributes, operands = node.get_attributes(AttentionAttributes), name_operands(node.op, args)
    token_count, key_count, selection = node.shape[0], len(operands["key"]), get_selection(node, args)
    last_keys = get_last_keys(node, args)
    lengths = operands["lengths"] if node.op is Op.BATCHED_ATTENTION else np.array([key_count])
    lengths = lengths.clip(1, key_count // len(lengths))
    for token in range(token_count):
        if node.op is Op.PAGED_ATTENTION:
            sequence, position = operands["sequence_indices"][token], operands["positions"][token]
            last_position = position
        else:
            sequence, position = divmod(token, token_count // len(lengths))
            last_position = min(position, lengths[sequence] - 1) if attributes.causal else lengths[sequence] - 1
        first_position = max(0, last_position + 1 - attributes.window) if attributes.window else 0
        last_position = last_position if last_keys is None else last_keys[token]
        positions = np.arange(first_position, last_position + 1) if selection is None else selection[token]
        positions = positions[(first_position <= positions) & (positions <= last_position)]
        if node.op is Op.PAGED_ATTENTION:
            rows = find_cache_slots(operands["page_table"], sequence, positions)
        else:
            rows = positions + sequence * (key_count // len(lengths))
        yield QueryKeys(position, positions, rows)


def find_cache_slots(page_table: Array, sequence_indices: Array, positions: Array) -> Array:
    return np.asarray(page_table[sequence_indices, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE)


def compute_scores(query: Array, keys: Array) -> Array:
    """Return the [heads, keys] dot products of a [heads, size] `query` and [keys, KV heads, size] `keys`."""
    scores = query.reshape(keys.shape[1], -1, keys.shape[2]) @ keys.transpose(1, 2, 0)
    return np.asarray(scores.reshape(len(query), len(keys)))


def compute_weights(scores: Array, sinks: Array) -> Array:
    """Return the softmax of `scores`, with `sinks` as one more term of each head's denominator."""
    max_scores = np.maximum(scores.max(axis=-1, keepdims=True, initial=INITIAL_MAX_SCORE), sinks)
    weights = np.exp(scores - max_scores)
    return np.asarray(weights / np.maximum(weights.sum(axis=-1, keepdims=True) + np.exp(sinks - max_scores), 1))


def sum_weighted_values(weights: Array, values: Array) -> Array:
    """Return the [heads, size] sums of [keys, KV heads, size] `values` with [heads, keys] `weights`."""
    key_count, kv_head_count, size = values.shape
    grouped_weights = weights.reshape(kv_head_count, len(weights) // kv_head_count, key_count)
    return np.asarray((grouped_weights @ values.transpose(1, 0, 2)).reshape(len(weights), size))


def compute_attention(node: Node, args: Sequence[Array], evaluate_nodes: NodeEvaluator) -> Array:
    """Compute any of the attention ops, given the values `args` of the operands of `node`."""
    attributes, (_, head_count, value_size) = node.get_attributes(AttentionAttributes), node.shape
    (q, k, v), function = args[:3], attributes.score_function
    result = np.empty(node.shape, q.dtype)
    rows = np.array([-1])
    for token, query_keys in enumerate(iterate_query_keys(node, args)):
        if not np.array_equal(rows, query_keys.key_rows):  # an encoder's tokens all read the same rows
            rows = query_keys.key_rows
            keys, values = k[rows].astype(q.dtype, copy=False), v[rows, :, :value_size].astype(q.dtype, copy=False)
        scores = compute_scores(q[token], keys) * attributes.scale
        sinks = np.asarray(-np.inf, q.dtype)
        if function:
            arguments = [scores, *query_keys.create_score_indices(head_count), *get_captured_arrays(node, args)]
            results = evaluate_nodes(function.results, dict(zip(function.parameters, arguments, strict=True)))
            scores, sinks = np.broadcast_to(results[0], scores.shape), results[1] if function.sink else sinks
        result[token] = sum_weighted_values(compute_weights(scores, sinks), values)
    return result


def iterate_block_rows(node: Node, args: Sequence[Array]) -> Iterator[Array]:
    """Yield, for each token of the key selection `node`, the cache rows that end its sequence's complete blocks."""
    operands, block_size = name_operands(node.op, args), node.get_attributes(KeySelectionAttributes).block_size
    for position, sequence in zip(operands["positions"], operands["sequence_indices"], strict=True):
        yield find_cache_slots(operands["page_table"], sequence, np.arange(block_size - 1, position + 1, block_size))


def compute_key_selection(node: Node, args: Sequence[Array]) -> Array:
    """Return each token's positions of its best blocks by descending score, then of its unfinished block, or -1."""
    (q, k, positions, *_), (block_size, block_count) = args, node.get_attributes(KeySelectionAttributes)
    result = np.full(node.shape, -1)
    for token, rows in enumerate(iterate_block_rows(node, args)):
        scores = np.fmax(compute_scores(q[token], k[rows].astype(q.dtype)), 0).sum(axis=0)
        blocks = np.argsort(-scores, stable=True)[:block_count]
        result[token, : len(blocks) * block_size] = (blocks[:, None] * block_size + np.arange(block_size)).ravel()
        unfinished_positions = np.arange(len(rows) * block_size, positions[token] + 1)
        result[token, block_count * block_size :][: len(unfinished_positions)] = unfinished_positions
    return result
