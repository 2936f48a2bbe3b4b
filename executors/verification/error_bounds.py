"""Computes each op's reference value, with a bound on the error of a correct kernel.

Rounding to int8 and f16 is emulated, not added to the bound. The bound covers f32 rounding error propagated through a
kernel's ops, and values so close to a tie that this error can change their rounding direction.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from executors.interface import Array
from executors.reference import attention, int8_cache, recurrent, scan_scatter
from executors.reference.interpreter import compute_matmul, is_fixed_point
from executors.verification.reference_evaluation import (
    apply_op,
    find_streamed_weight_index,
    gather_weight_rows,
    iterate_row_blocks,
)
from planner.kernels.attention.problem import SCORE_BLOCK_SIZE
from planner.layouts.storage import ACTIVATION_BLOCK_SIZE, get_quant_format, get_storage_format
from specs.ir.attributes import KeySelectionAttributes, ReductionKind, ScatterAttributes
from specs.ir.elementwise import ELEMENTWISE_FUNCTIONS
from specs.ir.graph import AttentionAttributes, ElementwiseLoopAttributes, Node, create_node
from specs.ir.op_definitions import (
    ATTENTION_OPS,
    COMPARISON_OPS,
    ELEMENTWISE_OPS,
    get_captured_arrays,
    get_selection,
    name_operands,
)
from specs.ir.opcodes import Op

ULP = 2.0**-23  # relative; half of it for the device's rounding, and half for NumPy's
F32_MIN_NORMAL = 2.0**-126  # devices may flush anything smaller to zero
F16_MIN_NORMAL = 2.0**-14
F16_SUM_ERROR = 2.0**-6  # relative, for attention's sums of at most 64 weighted values
F16_SUM_MIN_MAGNITUDE = 2.0**-7  # those sums are scaled by this factor, so smaller values become subnormal
# in ULPs of the terms' magnitudes; a prefix sum is a tree, with at most twice this many roundings on a path
SCAN_ERROR_ULPS = 32
FFT_ERROR_ULPS = 4  # per factor of 2 in the length, relative to the sum of the operand's magnitudes
# (relative, absolute) error in ULPs. These are WGSL's bounds, except for sin and cos, where its 2**-11 is too loose.
_ERROR_ULPS = {
    Op.ADD: (1, 0),
    Op.SUBTRACT: (1, 0),
    Op.MULTIPLY: (1, 0),
    Op.TO_F32: (1, 0),
    Op.DIVIDE: (4, 0),
    Op.SQRT: (5, 0),
    Op.EXP: (4, 0),
    Op.LOG: (4, 4),
    Op.POWER: (8, 0),
    Op.SIN: (4, 8),
    Op.COS: (4, 8),
    Op.TANH: (8, 4),
    Op.ERF: (8, 8),
    Op.ERFINV: (16, 0),
    Op.ARCTAN2: (16, 0),
}
# These ops first scale their first argument, which adds this many ULPs of error to it.
_ARGUMENT_ERROR_ULPS = {Op.EXP: 2, Op.SIN: 2, Op.COS: 2, Op.FLOOR_DIVIDE: 4, Op.REMAINDER: 4}


class BoundedValue(NamedTuple):
    value: Array
    error_bound: Array  # by element


def create_exact_value(value: Array) -> BoundedValue:
    return BoundedValue(value, np.broadcast_to(np.float32(0), value.shape))


def evaluate_with_error_bound(
    node: Node, args: Sequence[BoundedValue], quantizes_activations: bool, kernel_formats: Collection[str] = ()
) -> BoundedValue:
    """Evaluate `node` on `args`, which omits a streamed weight.

    `quantizes_activations` enables int8 quantization in a `QUANTIZE_ACTIVATIONS` node. Recurrent state in `args` is
    updated in place, with its error bound. `kernel_formats` has `int8` and `f16` if an attention kernel uses them.
    """
    with np.errstate(all="ignore"):
        value, error_bound = _evaluate_op(node, args, quantizes_activations, kernel_formats)
        error_bound = np.where(np.isnan(error_bound), np.inf, error_bound)
        return BoundedValue(np.asarray(value), np.where(np.isfinite(value), error_bound, 0).astype(np.float32))


def _evaluate_op(
    node: Node, args: Sequence[BoundedValue], quantizes_activations: bool, kernel_formats: Collection[str]
) -> BoundedValue:
    if node.op is Op.MATMUL:
        weight_blocks = args[1:] or map(create_exact_value, iterate_row_blocks(node.args[1]))
        block_results = [
            _evaluate_matmul(args[0], rows, bool(get_quant_format(node.args[1]))) for rows in weight_blocks
        ]
        return BoundedValue(*(np.concatenate(array, axis=1) for array in zip(*block_results, strict=True)))
    if find_streamed_weight_index(node) is not None:
        return BoundedValue(
            gather_weight_rows(node.args[0], args[0].value), np.where(args[0].error_bound[..., None] > 0, np.inf, 0)
        )
    if node.op is Op.QUANTIZE_ACTIVATIONS:
        return _quantize_activations(args[0]) if quantizes_activations else args[0]
    if node.op is Op.KV_CACHE:
        return _evaluate_cache(node, *args)
    if node.op is Op.RECENT:
        x, state, state_indices = args
        return BoundedValue(
            *(recurrent.compute_recent(*pair, state_indices.value) for pair in zip(x, state, strict=True))
        )
    if node.op is Op.ELEMENTWISE_LOOP:
        return _evaluate_elementwise_loop(node, args)
    value = apply_op(node, [arg.value for arg in args])
    if node.op is Op.SCAN:
        return BoundedValue(value, _bound_scan_error(node, args[0], value))
    if node.op in (Op.SORT, Op.ARGSORT):
        row_bound = np.broadcast_to(args[0].error_bound.max(axis=-1, keepdims=True), node.shape)
        return BoundedValue(value, row_bound if node.op is Op.SORT else _bound_argsort_error(args[0], value, row_bound))
    if node.op is Op.SEGMENT_REDUCE:
        return BoundedValue(value, _bound_segment_error(node, args[0], args[-1]))
    if node.op is Op.FFT:
        return BoundedValue(value, _bound_fft_error(node, args))
    if node.op is Op.SCATTER:
        return BoundedValue(value, _bound_scatter_error(node, *args))
    if node.op in ELEMENTWISE_OPS:
        return BoundedValue(value, _bound_elementwise_error(node, args, value))
    if node.op is Op.REDUCE:
        return BoundedValue(value, _bound_reduction_error(node, args[0], value))
    if node.op in ATTENTION_OPS:
        return BoundedValue(value, _bound_attention_error(node, args, kernel_formats))
    if node.op is Op.SELECT_KEYS:
        return BoundedValue(value, _bound_key_selection_error(node, args))
    if node.op is Op.RECURRENCE:
        return BoundedValue(value, _bound_recurrence_error(name_operands(node.op, args)))
    return BoundedValue(value, _bound_data_movement_error(node, args))


def _bound_sum_error(term_count: int, magnitude: Array, total: Array) -> Array:
    """Return the rounding error bound of a sum of `term_count` terms, whose absolute values sum to `magnitude`.

    Errors mostly cancel, but they can all have one sign when `total` is large.
    """
    return np.asarray(ULP * ((4 + math.sqrt(term_count)) * magnitude + term_count / 8 * np.abs(total)) + F32_MIN_NORMAL)


def _evaluate_matmul(x: BoundedValue, w: BoundedValue, is_quantized: bool) -> BoundedValue:
    value, weight_magnitudes = compute_matmul(x.value, w.value), np.abs(w.value)
    if is_quantized:  # a block's offset is subtracted afterwards, so a zero weight still adds error
        term_magnitude_sum = compute_matmul(
            *(np.linalg.norm(operand.value, axis=-1, keepdims=True) for operand in (x, w))
        )
    else:
        term_magnitude_sum = compute_matmul(np.abs(x.value), weight_magnitudes)
    error_bound = _bound_sum_error(weight_magnitudes.shape[-1], term_magnitude_sum, value) + compute_matmul(
        x.error_bound, weight_magnitudes
    )
    return BoundedValue(
        value, error_bound + compute_matmul(np.abs(x.value), w.error_bound) if w.error_bound.any() else error_bound
    )


def _quantize_activations(x: BoundedValue, block_size: int = ACTIVATION_BLOCK_SIZE) -> BoundedValue:
    """Return `x` quantized to int8 blocks and dequantized. The bound covers codes that may differ on a device."""
    blocks, error_bound = (array.reshape(-1, block_size) for array in x)
    scale = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), 1e-30) / 127
    scale_bound = error_bound.max(axis=1, keepdims=True) / 127 + 4 * ULP * scale
    scaled_values = blocks / scale
    code_bound = (error_bound + np.abs(scaled_values) * scale_bound) / scale + 4 * ULP * np.abs(scaled_values)
    codes = np.rint(scaled_values)
    code_errors = np.maximum(np.rint(scaled_values + code_bound) - codes, codes - np.rint(scaled_values - code_bound))
    total_bound = code_errors * (scale + scale_bound) + np.abs(codes) * scale_bound
    return BoundedValue((codes * scale).reshape(x.value.shape), total_bound.reshape(x.value.shape))


def _round_to_f16(x: BoundedValue) -> BoundedValue:
    radius = x.error_bound + ULP * np.abs(x.value)
    low, nearest, high = ((x.value + sign * radius).astype(np.float16).astype(np.float32) for sign in (-1, 0, 1))
    error_bound = np.maximum(high - nearest, nearest - low) + np.where(
        np.abs(x.value) < F16_MIN_NORMAL, F16_MIN_NORMAL, 0
    )
    # A kernel stores NaN on f16 overflow, which must be reported as a mismatch.
    is_representable = np.isfinite(nearest)
    return BoundedValue(
        np.where(is_representable, nearest, x.value), np.where(is_representable, error_bound, x.error_bound)
    )


def _evaluate_cache(node: Node, rows: BoundedValue, slot_mapping: BoundedValue) -> BoundedValue:
    stored_rows = _round_to_f16(rows) if get_storage_format(node) == "F16" else rows
    if get_storage_format(node) == "I8":
        stored_rows = BoundedValue(
            rows.value,
            rows.error_bound + int8_cache.compute_max_quantization_error(np.abs(rows.value) + rows.error_bound),
        )
    value, error_bound = (apply_op(node, [array, slot_mapping.value]) for array in stored_rows)
    error_bound[-1] = np.inf  # padding tokens race for the last slot, and nothing reads it
    return BoundedValue(value, error_bound)


def _bound_elementwise_error(node: Node, args: Sequence[BoundedValue], value: Array) -> Array:
    operation = ELEMENTWISE_FUNCTIONS[node.op]
    arg_values = [arg.value.astype(np.float64) for arg in args]
    arg_bounds = [arg.error_bound for arg in args]
    if node.op is Op.CHECK:
        return arg_bounds[0]
    if node.op is Op.WHERE:
        either_branch_bound = np.abs(arg_values[1] - arg_values[2]) + arg_bounds[1] + arg_bounds[2]
        return np.where(arg_bounds[0] > 0, either_branch_bound, np.where(args[0].value, arg_bounds[1], arg_bounds[2]))
    if node.op in COMPARISON_OPS:
        combined_bound = arg_bounds[0] + arg_bounds[1]
        is_near_tie = (combined_bound > 0) & (np.abs(arg_values[0] - arg_values[1]) <= combined_bound)
        return np.asarray(is_near_tie & ~_is_same_element(*args))
    if node.op is Op.TO_BOOL:
        return np.asarray((arg_bounds[0] > 0) & (np.abs(arg_values[0]) <= arg_bounds[0]))
    if operation.operand_kind in ("bits", "integer"):
        return np.where(sum(arg_bounds) > 0, 1 if node.dtype == "bool" else np.inf, 0)
    error_bound = np.zeros(node.shape)
    if node.dtype == "f32":
        relative_ulps, absolute_ulps = _ERROR_ULPS.get(node.op, (0, 0))
        error_bound = (
            error_bound + ULP * (relative_ulps * np.abs(value) + absolute_ulps) + F32_MIN_NORMAL * bool(relative_ulps)
        )
        arg_bounds[0] = arg_bounds[0] + ULP * _ARGUMENT_ERROR_ULPS.get(node.op, 0) * np.nan_to_num(
            np.abs(arg_values[0]), posinf=0
        )
        if node.op is Op.POWER:  # exp2(y * log2(x))
            error_bound = error_bound + np.nan_to_num(
                4 * ULP * np.abs(value * arg_values[1]) * (1 + np.abs(np.log2(np.abs(arg_values[0]))))
            )
    exact_value = np.asarray(operation.numpy_function(*arg_values), np.float64)
    for arg_index, radius in enumerate(arg_bounds):
        if radius.any():
            low, high = (
                operation.numpy_function(
                    *arg_values[:arg_index], arg_values[arg_index] + offset, *arg_values[arg_index + 1 :]
                )
                for offset in (-radius, radius)
            )
            deviation = np.fmax(np.abs(low - exact_value), np.abs(high - exact_value))
            error_bound = error_bound + np.where(np.isinf(radius), np.inf, np.where(radius > 0, deviation, 0))
    if node.op is Op.DIVIDE:
        error_bound = np.where((arg_bounds[1] > 0) & (np.abs(arg_values[1]) <= arg_bounds[1]), np.inf, error_bound)
    return error_bound


def _is_same_element(left: BoundedValue, right: BoundedValue) -> Array:
    """Return where both operands are one computed element, as in `x[:, None] > x` or `x == max(x)`, with one error.

    Independent computations do not agree in both value and bound, unless they are rounded to integers or unbounded.
    """
    is_identical = (left.value == right.value) & (left.error_bound == right.error_bound)
    return np.asarray(is_identical & (left.value % 1 != 0) & np.isfinite(left.error_bound))


def _bound_argsort_error(x: BoundedValue, order: Array, row_bound: Array) -> Array:
    """Return infinity at each position of `order` whose value may swap with a neighbor's, and 0 at the others."""
    gaps = np.abs(np.diff(np.take_along_axis(x.value.astype(np.float64), order, -1), prepend=np.inf, append=np.inf))
    return np.where((np.fmin(gaps[..., :-1], gaps[..., 1:]) <= 2 * row_bound) & (row_bound > 0), np.inf, 0)


def _bound_reduction_error(node: Node, x: BoundedValue, value: Array) -> Array:
    term_count = x.value.shape[-1]
    if node.reduction_kind is ReductionKind.SUM:
        term_bound = _bound_sum_error(term_count, np.abs(x.value).sum(axis=-1), value) if node.dtype == "f32" else 0
        return np.asarray(x.error_bound.sum(axis=-1) + term_bound)
    if node.reduction_kind is ReductionKind.PRODUCT:
        return _bound_product_error(node, x, lambda factors: factors.prod(axis=-1))
    signed_values = x.value.astype(np.float64) * (-1 if node.reduction_kind is ReductionKind.MIN else 1)
    is_candidate = signed_values + x.error_bound >= (signed_values - x.error_bound).max(axis=-1, keepdims=True)
    error_bound = np.where(is_candidate, x.error_bound, 0).max(axis=-1)
    if node.reduction_kind is not ReductionKind.ARGMAX:
        return np.asarray(error_bound)
    return np.asarray(
        (error_bound > 0) * np.where(is_candidate, np.abs(np.arange(term_count) - value[..., None]), 0).max(axis=-1)
    )


def _bound_scan_error(node: Node, x: BoundedValue, value: Array) -> Array:
    if node.reduction_kind in (ReductionKind.MAX, ReductionKind.MIN):
        return scan_scatter.compute_scan(ReductionKind.MAX, x.error_bound)
    if node.reduction_kind is ReductionKind.SUM:
        return scan_scatter.compute_scan(ReductionKind.SUM, _bound_tree_sum_terms(node, x))
    return _bound_product_error(node, x, lambda factors: scan_scatter.compute_scan(ReductionKind.PRODUCT, factors))


def _bound_tree_sum_terms(node: Node, x: BoundedValue) -> Array:
    """Return the error that each term of `x` can contribute to a sum that is added as a tree."""
    rounding_bound = SCAN_ERROR_ULPS * ULP * np.abs(x.value.astype(np.float64)) + F32_MIN_NORMAL
    return np.asarray(x.error_bound + (node.dtype == "f32") * rounding_bound)


def _bound_product_error(node: Node, x: BoundedValue, multiply_factors: Callable[[Array], Array]) -> Array:
    magnitudes, is_float = np.abs(x.value.astype(np.float64)), node.dtype == "f32"
    if not (is_float or x.error_bound.any()):
        return np.zeros(node.shape)
    largest_products = multiply_factors(magnitudes * (1 + is_float * ULP) + x.error_bound)
    return np.asarray(largest_products - multiply_factors(magnitudes) + is_float * F32_MIN_NORMAL)


def _bound_segment_error(node: Node, offsets: BoundedValue, x: BoundedValue) -> Array:
    def reduce_segments(kind: ReductionKind, values: Array) -> Array:
        return scan_scatter.reduce_segments(kind, offsets.value, values, "f32")

    is_valid = (np.diff(offsets.value) >= 0).all() and [*offsets.value[[0, -1]]] == [0, x.value.shape[-1]]
    if offsets.error_bound.any() or not is_valid:  # invalid offsets are a run-time error, with any result
        return np.full(node.shape, np.inf)
    if node.reduction_kind is ReductionKind.SUM:
        return reduce_segments(ReductionKind.SUM, _bound_tree_sum_terms(node, x))
    if node.reduction_kind is ReductionKind.PRODUCT:
        return _bound_product_error(node, x, lambda factors: reduce_segments(ReductionKind.PRODUCT, factors))
    return np.asarray(reduce_segments(ReductionKind.MAX, x.error_bound).clip(0))


def _bound_fft_error(node: Node, parts: Sequence[BoundedValue]) -> Array:
    """Bound the error of a transform, in which each operand element reaches each result with a factor of modulus 1."""
    relative_bound = FFT_ERROR_ULPS * ULP * math.log2(node.shape[-2])
    term_bounds = np.sum([part.error_bound + relative_bound * np.abs(part.value) for part in parts], axis=0)
    return np.broadcast_to((term_bounds + F32_MIN_NORMAL).sum(axis=-1)[..., None, None], node.shape)


def _bound_scatter_error(node: Node, row_indices: BoundedValue, updates: BoundedValue) -> Array:
    """Bound the error of a scatter. An update whose row index has a nonzero error bound may be added to any row."""
    term_bound = updates.error_bound + (node.dtype == "f32") * (
        (2 + len(updates.value) ** 2 * 2.0**-38) * ULP * np.abs(updates.value) + F32_MIN_NORMAL
    )
    uncertain_row_bound = np.abs(updates.value[row_indices.error_bound > 0]).sum(axis=0, dtype=np.float64)
    wraps_negative_indices = node.get_attributes(ScatterAttributes).wraps_negative_indices
    return np.asarray(
        scan_scatter.scatter_add(row_indices.value, term_bound, node.shape[0], wraps_negative_indices)
        + uncertain_row_bound
    )


def _evaluate_elementwise_loop(node: Node, args: Sequence[BoundedValue]) -> BoundedValue:
    body, result_index = node.get_attributes(ElementwiseLoopAttributes)
    values, body_nodes = dict(zip(body.parameters, args, strict=True)), body.nodes
    for _ in range(body.trip_count):
        for body_node in body_nodes:
            body_args = [values[arg] for arg in body_node.args]
            values[body_node] = evaluate_with_error_bound(body_node, body_args, quantizes_activations=False)
        state = [values[variable] for variable in body.parameters[: len(body.next_values)]]
        next_state = [values[next_value] for next_value in body.next_values]
        if all(map(is_fixed_point, state, next_state)):
            break
        values |= zip(body.parameters, next_state, strict=False)
    return BoundedValue(*(np.broadcast_to(array, node.shape) for array in values[body.parameters[result_index]]))


def _bound_attention_error(node: Node, args: Sequence[BoundedValue], kernel_formats: Collection[str]) -> Array:
    """Bound the error of attention. A score error of d scales each softmax weight by at most exp(2d)."""
    (q, k, v), value_size, scale = args[:3], node.shape[-1], node.get_attributes(AttentionAttributes).scale
    error_bound = np.empty(node.shape)
    for token, query_keys in enumerate(attention.iterate_query_keys(node, [arg.value for arg in args])):
        keys = BoundedValue(*(array[query_keys.key_rows].astype(np.float32) for array in k))
        scores = _evaluate_scores(scale, query := BoundedValue(*(array[token] for array in q)), keys)
        if "int8" in kernel_formats:  # a kernel computes each score either from int8 blocks or in f32
            rounded_scores = _evaluate_scores(scale, _quantize_heads(query), _quantize_heads(keys))
            rounding_bound = np.abs(rounded_scores.value - scores.value) + rounded_scores.error_bound
            scores = scores._replace(error_bound=scores.error_bound + rounding_bound)
        scores, sinks = _evaluate_score_function(node, args, query_keys, scores)
        weights = attention.compute_weights(scores.value, sinks.value)
        magnitudes, value_bound = (
            attention.sum_weighted_values(weights, np.abs(array[query_keys.key_rows, :, :value_size])) for array in v
        )
        is_significant = scores.value + scores.error_bound > attention.INITIAL_MAX_SCORE
        score_bound = scores.error_bound.max(axis=1, keepdims=True, initial=0, where=is_significant) + sinks.error_bound
        error_bound[token] = (
            np.expm1(2 * score_bound) * magnitudes
            + _bound_sum_error(len(keys.value), 2 * magnitudes, 2 * magnitudes)
            + value_bound
            + F16_SUM_ERROR * (magnitudes + F16_SUM_MIN_MAGNITUDE) * ("f16" in kernel_formats)
        )
    has_uncertain_keys = (selection := get_selection(node, args)) and selection.error_bound.any()
    return np.full(node.shape, np.inf) if has_uncertain_keys else error_bound


def _bound_key_selection_error(node: Node, args: Sequence[BoundedValue]) -> Array:
    """Return infinity for the positions of each block whose rank depends on rounding, and 0 for the others."""
    (q, k), (block_size, block_count) = args[:2], node.get_attributes(KeySelectionAttributes)
    error_bound = np.zeros(node.shape)
    for token, rows in enumerate(attention.iterate_block_rows(node, [arg.value for arg in args])):
        keys = BoundedValue(*(array[rows].astype(np.float32) for array in k))
        products, radii = _evaluate_scores(1, BoundedValue(*(array[token] for array in q)), keys)
        low, scores, high = (np.fmax(products + sign * radii, 0).sum(axis=0) for sign in (-1, 0, 1))
        order = np.argsort(-scores, stable=True)
        low, high = low[order], high[order]
        # Whether each boundary between ranks may be crossed. Scores that are certainly zero keep their order.
        is_crossed = np.minimum.accumulate(low)[:-1] < np.maximum.accumulate(high[::-1])[::-1][1:]
        is_uncertain = (np.append(is_crossed, False) | np.append(False, is_crossed))[:block_count].repeat(block_size)
        error_bound[token, : len(is_uncertain)] = np.where(is_uncertain, np.inf, 0)
    return error_bound


def _quantize_heads(x: BoundedValue) -> BoundedValue:
    padding = [(0, 0)] * (x.value.ndim - 1) + [(0, -x.value.shape[-1] % SCORE_BLOCK_SIZE)]
    return _quantize_activations(BoundedValue(*(np.pad(array, padding) for array in x)), SCORE_BLOCK_SIZE)


def _evaluate_scores(scale: float, query: BoundedValue, keys: BoundedValue) -> BoundedValue:
    """Return the scaled [heads, keys] scores of one token's `query`."""
    query_magnitudes, key_magnitudes = np.abs(query.value), np.abs(keys.value)
    magnitudes = attention.compute_scores(query_magnitudes, key_magnitudes)
    error_bound = (
        _bound_sum_error(query.value.shape[-1], magnitudes, magnitudes)
        + attention.compute_scores(query.error_bound, key_magnitudes)
        + attention.compute_scores(query_magnitudes, keys.error_bound)
    )
    return BoundedValue(attention.compute_scores(query.value, keys.value) * scale, abs(scale) * error_bound)


def _evaluate_score_function(
    node: Node, args: Sequence[BoundedValue], query_keys: attention.QueryKeys, scores: BoundedValue
) -> tuple[BoundedValue, BoundedValue]:
    """Return one token's modified `scores` and its sinks."""
    function, no_sinks = node.get_attributes(AttentionAttributes).score_function, create_exact_value(np.array(-np.inf))
    if not function:
        return scores, no_sinks
    indices = map(create_exact_value, query_keys.create_score_indices(node.shape[1]))
    values = dict(zip(function.parameters, [scores, *indices, *get_captured_arrays(node, args)], strict=True))
    for body_node in function.nodes:
        values[body_node] = evaluate_with_error_bound(body_node, [values[arg] for arg in body_node.args], False)
    value, error_bound = (np.broadcast_to(array, scores.value.shape) for array in values[function.score])
    # Kernels convert the result to base 2, which rounds it again.
    modified_scores = BoundedValue(value, error_bound + 2 * ULP * np.abs(value))
    return modified_scores, values[function.sink] if function.sink else no_sinks


def _bound_recurrence_error(operands: Mapping[str, BoundedValue]) -> Array:
    """Propagate the L2 norm of each state column's error. An elementwise bound would double with each delta update."""
    q, k, v, decay = operands["query"], operands["key"], operands["value"], operands["decay"]
    state, state_indices = operands["state"], operands["state_indices"]
    values = {name: operand.value for name, operand in operands.items()}
    (q_norm, q_bound), (k_norm, k_bound) = (
        [np.linalg.norm(recurrent.repeat_to_value_heads(array, v.value), axis=2, keepdims=True) for array in pair]
        for pair in (q, k)
    )
    max_decay, decay_bound = (
        np.abs(array).reshape(*v.value.shape[:2], -1).max(axis=2, keepdims=True) for array in decay
    )
    term_count = k.value.shape[2]
    error_bound, state_error = np.empty_like(v.value), np.zeros_like(v.value[0])
    for token, (previous_state, next_state) in enumerate(recurrent.iterate_recurrent_states(values)):
        has_predecessor, _, write_slot = state_indices.value[token]
        state_norm, next_state_norm = np.linalg.norm(previous_state, axis=1), np.linalg.norm(next_state, axis=1)
        state_error = (max_decay[token] * state_error if has_predecessor else 0) + (
            decay_bound[token] + ULP * max_decay[token]
        ) * state_norm
        update, update_bound = np.abs(v.value[token]), v.error_bound[token]
        if "rate" in operands:
            rate, rate_bound = (array[token, :, None] for array in operands["rate"])
            state_error = state_error * np.maximum(1, np.abs(1 - rate * k_norm[token] ** 2))
            delta = update + k_norm[token] * max_decay[token] * state_norm
            delta_bound = (
                update_bound
                + k_bound[token] * max_decay[token] * state_norm
                + _bound_sum_error(term_count, delta, delta)
            )
            update, update_bound = np.abs(rate) * delta, np.abs(rate) * delta_bound + rate_bound * delta
        state_error = (
            state_error
            + k_norm[token] * update_bound
            + (k_bound[token] + ULP * k_norm[token]) * update
            + ULP * next_state_norm
        )
        magnitude = q_norm[token] * next_state_norm
        error_bound[token] = (
            q_norm[token] * state_error
            + q_bound[token] * next_state_norm
            + _bound_sum_error(term_count, magnitude, magnitude)
        )
        if write_slot >= 0:
            state.error_bound[write_slot] = state_error[:, None, :, None] + F32_MIN_NORMAL
    return error_bound


def _bound_data_movement_error(node: Node, args: Sequence[BoundedValue]) -> Array:
    """Propagate error bounds through a view, concatenation or gather, by applying the same op to them."""
    float_node = create_node(node.op, node.args, node.shape, "f32", node.attributes)
    if node.op is not Op.GATHER:
        return apply_op(float_node, [arg.error_bound for arg in args])
    table, indices = args
    is_uncertain = (
        indices.error_bound.reshape(indices.error_bound.shape + (1,) * (table.value.ndim - node.axis - 1)) > 0
    )
    return np.where(is_uncertain, np.inf, apply_op(float_node, [table.error_bound, indices.value]))
