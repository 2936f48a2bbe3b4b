"""`recent` and `recurrence`, which keep a fixed-size recurrent state per sequence of a language model.

Each has a recurrent state node: an array of slots that persists between steps. The batch's state indices select the
slot that a sequence reads and the slot that it writes. The two always differ, so no thread reads what another writes,
and the previous state remains as a snapshot.
"""

from typing import Any

from specs.builtins.arguments import as_array, require_integer
from specs.ir import builders
from specs.ir.attributes import RecurrentAttributes, RecurrentStateAttributes
from specs.ir.batch_metadata import BatchShape
from specs.ir.graph import Node, Shape, create_node
from specs.ir.opcodes import Op
from specs.support.errors import UserError
from specs.support.integers import ceil_div

MAX_RECENT_ROWS = 32  # one thread holds them all in registers
MAX_KEY_SIZE = 512  # without subgroups, a thread holds a whole column of the state
KEY_VECTOR_WIDTH = 4  # kernels load a key, and a column of the state, in vectors of this many values


def build_recent(x: Any, n: Any, batch: BatchShape, state_index: int) -> Node:
    rows = builders.cast(as_array(x), "f32")
    if rows.shape[:1] != (batch.token_count,) or not rows.size:
        raise UserError(f"recent(...) requires x to have one row for each token, got {rows.type}")
    if not 0 < require_integer(n, "n") <= MAX_RECENT_ROWS:
        raise UserError(f"recent: n must be from 1 to {MAX_RECENT_ROWS}, got {n}")
    shape = builders.validate_shape((*rows.shape, n))
    if n == 1:
        return builders.reshape(rows, shape)
    return _create_recurrent_node(Op.RECENT, (rows,), shape, (*rows.shape[1:], n - 1), batch, state_index)


def build_recurrence(q: Any, k: Any, v: Any, decay: Any, rate: Any, batch: BatchShape, state_index: int) -> Node:
    query, keys, values, decay_factors = (builders.cast(as_array(operand), "f32") for operand in (q, k, v, decay))
    _validate_shapes(query, keys, values, batch.token_count)
    token_count, head_count, value_size = values.shape
    vector_count = ceil_div(keys.shape[2], KEY_VECTOR_WIDTH)
    args = [*(builders.pad_last_axis(operand, vector_count * KEY_VECTOR_WIDTH, 0) for operand in (query, keys)), values]
    if len(decay_factors.shape) == 3 and decay_factors.shape[2] > 1:
        channel_decay = _broadcast_argument("decay", decay_factors, (token_count, head_count, keys.shape[2]))
        args.append(builders.pad_last_axis(channel_decay, vector_count * KEY_VECTOR_WIDTH, 0))
    else:
        head_decay = (
            builders.reshape(decay_factors, decay_factors.shape[:2])
            if decay_factors.shape[2:] == (1,)
            else decay_factors
        )
        args.append(_broadcast_argument("decay", head_decay, (token_count, head_count)))
    if rate is not None:
        args.append(_broadcast_argument("rate", builders.cast(as_array(rate), "f32"), (token_count, head_count)))
    return _create_recurrent_node(
        Op.RECURRENCE,
        tuple(args),
        values.shape,
        (head_count, vector_count, value_size, KEY_VECTOR_WIDTH),
        batch,
        state_index,
    )


def _create_recurrent_node(
    op: Op, args: tuple[Node, ...], shape: Shape, slot_shape: Shape, batch: BatchShape, state_index: int
) -> Node:
    state_indices = batch.create_field_node("state_indices")
    state_attributes = RecurrentStateAttributes(state_index, batch.state_slot_count)
    state = builders.validate_buffer_size(
        create_node(Op.RECURRENT_STATE, (), (batch.state_slot_count, *slot_shape), "f32", state_attributes)
    )
    attributes = RecurrentAttributes(has_one_token_per_sequence=batch.token_count == batch.sequence_count)
    return create_node(op, (*args, state, state_indices), shape, "f32", attributes)


def _broadcast_argument(name: str, x: Node, shape: Shape) -> Node:
    try:
        return builders.broadcast(x, shape)
    except UserError:
        axes = "tokens, heads, key size" if len(shape) == 3 else "tokens, heads"
        raise UserError(f"{name} must broadcast to [{axes}] = {list(shape)}, got {x.type}") from None


def _validate_shapes(q: Node, k: Node, v: Node, token_count: int) -> None:
    operand_types = f"q is {q.type}, k is {k.type} and v is {v.type}"
    if any(len(operand.shape) != 3 or operand.shape[0] != token_count or not operand.size for operand in (q, k, v)):
        raise UserError(f"recurrence requires [tokens, heads, size] arrays, but {operand_types}")
    if q.shape != k.shape or v.shape[1] % k.shape[1]:
        raise UserError(f"q and k must have equal shapes, and a head count that divides that of v, but {operand_types}")
    if k.shape[2] > MAX_KEY_SIZE:
        raise UserError(f"the head size of q and k must be at most {MAX_KEY_SIZE}, but {operand_types}")
