"""`recent` and `recurrence` on NumPy. Both update their recurrent state argument in place."""

from collections.abc import Iterator, Mapping

import numpy as np

from executors.interface import Array


def compute_recent(x: Array, state_slots: Array, state_indices: Array) -> Array:
    """Return each token's sliding window of `x` along a new last axis, oldest first, and update `state_slots`."""
    result = np.empty((*x.shape, state_slots.shape[-1] + 1), x.dtype)
    result[..., -1] = x
    for token, (has_predecessor, read_slot, write_slot) in enumerate(state_indices.tolist()):
        result[token, ..., :-1] = (
            result[token - 1, ..., 1:] if has_predecessor else state_slots[read_slot] if read_slot >= 0 else 0
        )
        if write_slot >= 0:
            state_slots[write_slot] = result[token, ..., 1:]
    return result


def compute_recurrence(operands: Mapping[str, Array]) -> Array:
    queries = repeat_to_value_heads(operands["query"], operands["value"])
    steps = zip(queries, iterate_recurrent_states(operands), strict=True)
    return np.stack([(query[:, None] @ next_state)[:, 0] for query, (_, next_state) in steps])


def repeat_to_value_heads(x: Array, v: Array) -> Array:
    return x.repeat(v.shape[1] // x.shape[1], axis=1)


def iterate_recurrent_states(operands: Mapping[str, Array]) -> Iterator[tuple[Array, Array]]:
    """Yield the state before and after each token, as [heads, key size, value size]."""
    k, v, decay, rate = operands["key"], operands["value"], operands["decay"], operands.get("rate")
    state_slots, state_indices = operands["state"], operands["state_indices"]
    head_count, vector_count, value_size, _ = state_slots.shape[1:]
    keys = repeat_to_value_heads(k, v)
    state = zero_state = np.zeros((head_count, k.shape[2], value_size), v.dtype)
    for token, (has_predecessor, read_slot, write_slot) in enumerate(state_indices.tolist()):
        previous_state = (
            state
            if has_predecessor
            else state_slots[read_slot].swapaxes(2, 3).reshape(zero_state.shape)
            if read_slot >= 0
            else zero_state
        )
        state, update = previous_state * decay[token].reshape(head_count, -1, 1), v[token]
        if rate is not None:
            update = rate[token, :, None] * (update - (keys[token, :, None] @ state)[:, 0])
        state = state + keys[token, :, :, None] * update[:, None]
        if write_slot >= 0:
            state_slots[write_slot] = state.reshape(head_count, vector_count, -1, value_size).swapaxes(2, 3)
        yield previous_state, state
