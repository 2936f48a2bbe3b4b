"""The `attention` function, over arrays or over caches, and `select_keys`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from specs.builtins.arguments import as_array, require_integer
from specs.builtins.indexing import expand_ellipsis, slice_to_range
from specs.ir import builders
from specs.ir.attributes import CacheKind, KeySelectionAttributes, KVCacheAttributes
from specs.ir.batch_metadata import BatchShape, count_kv_slots
from specs.ir.graph import AttentionAttributes, Node, ScoreFunction, create_node
from specs.ir.opcodes import Op
from specs.support.errors import UserError
from specs.support.integers import round_up

HEAD_ALIGNMENT = 8  # kernels load and store a head in vectors of this many values
MAX_SELECTED_BLOCKS = 1024  # a kernel sorts twice as many in shared memory
MAX_SELECTION_HEADS = 16  # a thread has an accumulator per head for each of its blocks

# From the counts of heads, query positions and key positions, to the score function and its captured arrays.
ScoreTracer = Callable[[tuple[int, int, int]], tuple[ScoreFunction | None, list[Node]]]


@dataclass(frozen=True)
class CachedValue:
    """The result of `cache(x)`: the rows of x for all tokens so far. Only this module's functions read it."""

    is_causal: ClassVar[bool] = True
    rows: Node
    cache_index: int
    batch_shape: BatchShape
    prefix_size: int | None = None  # set by `cache(x)[..., :size]`

    def __repr__(self) -> str:
        return "a cache, which only attention(...) and select_keys(...) can read"

    @property
    def max_key_count(self) -> int:
        return self.batch_shape.context_length

    def slice_prefix(self, subscripts: tuple[Any, ...]) -> "CachedValue":
        *leading_parts, last_part = expand_ellipsis(subscripts, self.rows)
        indices = slice_to_range(last_part, self.prefix_size or self.rows.shape[-1]) if type(last_part) is slice else ()
        if not indices or indices != range(len(indices)) or any(part != slice(None) for part in leading_parts):
            raise UserError("the only subscript of a cache is a non-empty prefix of its last axis, as in c[..., :512]")
        return replace(self, prefix_size=len(indices))

    def create_cache_node(self, is_windowed: bool = False) -> Node:
        """Return the node that writes the rows. It is the same for all readers of the cache in one page pool."""
        batch, rows = self.batch_shape, pad_head(builders.cast(self.rows, "f32"))
        slot_count = count_kv_slots(batch.window_page_count if is_windowed else batch.page_count)
        kind = CacheKind.WINDOW if is_windowed else CacheKind.FULL
        attributes = KVCacheAttributes(self.cache_index, slot_count, batch.cache_format, kind)
        slot_mapping = batch.create_field_node("window_slot_mapping" if is_windowed else "slot_mapping")
        return create_node(Op.KV_CACHE, (rows, slot_mapping), rows.shape, "f32", attributes)

    def create_address_nodes(self, is_windowed: bool = False) -> list[Node]:
        """Return the batch metadata through which a token finds its sequence's rows."""
        names = ("positions", "sequence_indices", "window_page_table" if is_windowed else "page_table")
        return [self.batch_shape.create_field_node(name) for name in names]

    def create_last_keys(self, bidirectional_images: bool) -> Node | None:
        """Return the position of each token's last key, or None if that is the token's own."""
        batch = self.batch_shape
        return batch.create_field_node("last_keys") if bidirectional_images and batch.has_images else None


def build_attention(
    q: Any,
    k: Any,
    v: Any,
    scale: Any = None,
    window: Any = None,
    causal: Any = None,
    lengths: Any = None,
    selected: Any = None,
    bidirectional_images: Any = False,
    trace_score_function: ScoreTracer = lambda _: (None, []),
) -> Node:
    """Validate the arguments of the language's `attention`, and return its result."""
    is_cached = isinstance(k, CachedValue)
    if (is_cached or isinstance(v, CachedValue)) and type(k) is not type(v):
        raise UserError("attention: k and v must both be cache(...) results, both encoder_cache(...), or both arrays")
    has_kv_cache = is_cached and k.is_causal
    query, keys, values = (
        builders.cast(operand.rows if isinstance(operand, CachedValue) else as_array(operand), "f32")
        for operand in (q, k, v)
    )
    causal = has_kv_cache if causal is None else causal
    if not isinstance(causal, bool):
        raise UserError(f"causal must be true or false, got {builders.describe_value(causal)}")
    _validate_shapes(query, keys, values)
    if isinstance(q, CachedValue) or (has_kv_cache and not causal):
        raise UserError("attention over a KV cache requires causal=true, and q must not be a cache(...) result")
    if is_cached and causal and not has_kv_cache:
        raise UserError("attention over an encoder cache cannot be causal")
    is_batched = len(query.shape) == 4
    if is_cached and is_batched:
        raise UserError(f"attention over a KV cache requires [tokens, heads, size] arrays, but q is {query.type}")
    if lengths is not None and not is_batched:
        raise UserError(f"lengths requires [sequences, tokens, heads, size] arrays, but q is {query.type}")
    if causal and query.shape[-3] != keys.shape[-3]:
        raise UserError(f"causal attention requires equal token counts, but q is {query.type} and k is {keys.type}")
    if window is not None and not (causal and 0 < require_integer(window, "window") <= builders.MAX_AXIS_LENGTH):
        raise UserError(
            f"window must be from 1 to {builders.MAX_AXIS_LENGTH:,} and requires causal attention, "
            f"got window={window}, causal={builders.describe_value(causal)}"
        )
    if scale is not None and not (isinstance(scale, int | float) and math.isfinite(scale)):
        raise UserError(f"scale must be a finite number, got {builders.describe_value(scale)}")
    if is_cached and k.prefix_size not in (None, keys.shape[-1]):
        raise UserError(f"attention: only v may be a prefix of a cache, but k is {k.prefix_size} of {keys.type}")
    if not isinstance(bidirectional_images, bool):
        raise UserError(
            f"bidirectional_images must be true or false, got {builders.describe_value(bidirectional_images)}"
        )
    if bidirectional_images and (not has_kv_cache or selected is not None):
        raise UserError("attention: bidirectional_images requires a KV cache, and excludes selected")

    *leading_shape, head_count, head_size = query.shape
    query_count = k.batch_shape.context_length if is_cached else query.shape[-3]
    key_count = k.max_key_count if is_cached else keys.shape[-3]
    score_function, captured_arrays = trace_score_function((head_count, query_count, key_count))
    selections = [] if selected is None else [_resolve_selection(selected, query, has_kv_cache)]
    last_keys = [node] if is_cached and (node := k.create_last_keys(bidirectional_images)) else []
    value_size = (is_cached and v.prefix_size) or values.shape[-1]
    if is_cached:
        is_windowed = selected is None and k.batch_shape.uses_window_pool(window)
        op, args = Op.PAGED_ATTENTION, [pad_head(query), *(cache.create_cache_node(is_windowed) for cache in (k, v))]
        args += k.create_address_nodes(is_windowed)
    else:
        op, args = Op.ATTENTION, [pad_head(operand) for operand in (query, keys, values)]
    if is_batched:
        op = Op.BATCHED_ATTENTION
        args = [builders.reshape(operand, (math.prod(operand.shape[:2]), *operand.shape[2:])) for operand in args]
        args.append(_resolve_lengths(lengths, *keys.shape[:2]))
        if not query.size:
            return builders.full((*leading_shape, head_count, value_size), 0, "f32")
    attributes = AttentionAttributes(
        float(head_size**-0.5 if scale is None else scale),
        causal,
        window,
        score_function,
        has_selection=bool(selections),
        has_last_keys=bool(last_keys),
    )
    shape = (math.prod(leading_shape), head_count, round_up(value_size, HEAD_ALIGNMENT))
    result = create_node(op, (*args, *selections, *last_keys, *captured_arrays), shape, "f32", attributes)
    result = builders.reshape(result, (*leading_shape, *shape[1:]))
    return builders.slice_axis(result, len(result.shape) - 1, range(value_size))


def select_keys(q: Any, k: Any, block_size: Any, budget: Any) -> Node:
    """For attention's `selected`: the key positions in each token's best blocks, and in its unfinished one."""
    query = builders.cast(as_array(q), "f32")
    if type(k) is not CachedValue or k.prefix_size:
        raise UserError(f"select_keys: k must be a whole cache(...) result, got {builders.describe_value(k)}")
    if len(query.shape) != 3 or not query.size or k.rows.shape != (query.shape[0], 1, query.shape[2]):
        raise UserError(
            f"select_keys requires q of [tokens, heads, size] and k of [tokens, 1, size], "
            f"but q is {query.type} and k is {k.rows.type}"
        )
    if require_integer(block_size, "block_size") < 1 or require_integer(budget, "budget") < 1 or budget % block_size:
        raise UserError(f"budget must be a positive multiple of block_size, got {budget} and {block_size}")
    if budget // block_size > MAX_SELECTED_BLOCKS or query.shape[1] > MAX_SELECTION_HEADS:
        raise UserError(
            f"select_keys supports {MAX_SELECTED_BLOCKS:,} blocks and {MAX_SELECTION_HEADS} heads, "
            f"got {budget // block_size:,} and {query.shape[1]}"
        )
    args = (pad_head(query), k.create_cache_node(), *k.create_address_nodes())
    shape = builders.validate_shape((query.shape[0], budget + block_size - 1))
    return create_node(Op.SELECT_KEYS, args, shape, "i32", KeySelectionAttributes(block_size, budget // block_size))


def pad_head(x: Node) -> Node:
    return builders.pad_last_axis(x, round_up(x.shape[-1], HEAD_ALIGNMENT), 0)


def _resolve_selection(argument: Any, query: Node, is_cached: bool) -> Node:
    selection = as_array(argument)
    if not is_cached:
        raise UserError("attention: selected requires a KV cache; without one, use mask")
    if selection.dtype != "i32" or selection.shape[:-1] != query.shape[:1] or not selection.size:
        raise UserError(f"selected must be i32[tokens, n], each token's n key positions, got {selection.type}")
    return selection


def _resolve_lengths(argument: Any, sequence_count: int, key_count: int) -> Node:
    lengths = builders.full((sequence_count,), key_count, "i32") if argument is None else as_array(argument)
    if (lengths.dtype, lengths.shape) != ("i32", (sequence_count,)):
        raise UserError(f"lengths must be i32[{sequence_count}], one per sequence, got {lengths.type}")
    return lengths


def _validate_shapes(q: Node, k: Node, v: Node) -> None:
    operand_types = f"q is {q.type}, k is {k.type} and v is {v.type}"
    if any(
        len(operand.shape) not in (3, 4) or operand.shape[:-3] != q.shape[:-3] or 0 in operand.shape[-2:]
        for operand in (q, k, v)
    ):
        raise UserError(
            f"attention requires [tokens, heads, size] arrays, or equal-size batches of them, but {operand_types}"
        )
    if k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1] or q.shape[-2] % k.shape[-2]:
        raise UserError(
            f"q and k must have equal head sizes, and k and v equal token and head counts, "
            f"with a head count that divides that of q, but {operand_types}"
        )
    if q.size and not k.size:
        raise UserError(f"attention requires at least one key, but {operand_types}")
