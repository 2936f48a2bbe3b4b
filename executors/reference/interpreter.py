"""Runs a logical graph on NumPy. It is the plans' oracle, the constant folder, and the fallback without a GPU."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from executors.interface import Array
from executors.reference import int8_cache, recurrent, scan_scatter
from executors.reference.attention import compute_attention, compute_key_selection
from executors.reference.sampling import sample_token
from specs.ir import loops
from specs.ir.attributes import (
    Check,
    KVCacheAttributes,
    LoopAttributes,
    LoopResultAttributes,
    PadAttributes,
    ScatterAttributes,
    SliceAttributes,
    WeightAttributes,
)
from specs.ir.elementwise import ELEMENTWISE_FUNCTIONS
from specs.ir.graph import NUMPY_DTYPES, ConstantAttributes, ElementwiseLoopAttributes, Graph, Node, sort_topologically
from specs.ir.op_definitions import ELEMENTWISE_OPS, name_operands
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import get_check


def evaluate_topologically(
    roots: Iterable[Node],
    known_values: Mapping[Node, Array],
    compute_node: Callable[[Node, Mapping[Node, Array]], Array],
    get_dependencies: Callable[[Node], tuple[Node, ...]] = loops.get_node_dependencies,
) -> list[Array]:
    """Return the values of `roots`. Compute nodes in topological order, and free each value after its last use."""
    roots = list(roots)
    nodes = sort_topologically(roots, known_values.__contains__, get_dependencies)
    values = dict(known_values)
    use_counts = Counter([*roots, *(arg for node in nodes for arg in get_dependencies(node))])
    with np.errstate(all="ignore"):
        for node in nodes:
            values[node] = compute_node(node, values)
            for arg in get_dependencies(node):
                use_counts[arg] -= 1
                if not use_counts[arg]:
                    del values[arg]
    return [values[root] for root in roots]


class ReferenceInterpreter:
    """Evaluates nodes, and keeps dequantized weights, constants, KV caches and state between runs."""

    def __init__(self, float_dtype: str = "float32", *, runs_checks: bool = True) -> None:
        self._runs_checks = runs_checks
        self._dtypes = {**NUMPY_DTYPES, "f32": float_dtype}
        self._constants: WeakKeyDictionary[Node, Array] = WeakKeyDictionary()  # freed with the graphs that use them
        self.state: dict[object, Array] = {}

    def evaluate_nodes(self, roots: Iterable[Node], known_values: Mapping[Node, Array]) -> list[Array]:
        """Return the values of `roots`. `known_values` has the inputs and any other precomputed values."""
        return evaluate_topologically(roots, known_values, self._evaluate_node)

    def run_loop(self, node: Node, args: Sequence[Array]) -> Array:
        """Return an object array of the results of the loop `node`, given the values of its dependencies as `args`."""
        variables, _, next_values = loops.get_loop_operands(node)
        captured_values = dict(zip(loops.find_captured_values(node), args[len(variables) :], strict=True))
        results = np.empty(len(variables), object)
        trip_count = node.get_attributes(LoopAttributes).trip_count
        for index, value in enumerate(self._run_iterations(variables, next_values, trip_count, args, captured_values)):
            results[index] = value
        return results

    def _run_iterations(
        self,
        variables: Sequence[Node],
        next_values: Sequence[Node],
        trip_count: int,
        state: Sequence[Array],
        captured_values: Mapping[Node, Array],
    ) -> Sequence[Array]:
        """Return the values of `variables` after `trip_count` iterations, starting from `state`."""
        for _ in range(trip_count):
            variable_values = dict(zip(variables, state, strict=False))
            state = self.evaluate_nodes(next_values, {**captured_values, **variable_values})
            if is_fixed_point(variable_values.values(), state):  # as a conditional loop reaches once it stops
                break
        return state

    def _evaluate_node(self, node: Node, values: Mapping[Node, Array]) -> Array:
        if node in self._constants:
            return self._constants[node]
        args = [values[arg] for arg in loops.get_node_dependencies(node)]
        if node.op is Op.LOOP:
            return self.run_loop(node, args)
        if node.op is Op.KV_CACHE:
            return self._append_to_cache(node, *args)
        if node.op is Op.ENCODER_CACHE:
            return self._get_cache(node)
        is_constant = node.op not in (Op.STATE, Op.RECURRENT_STATE, Op.INPUT) and all(
            arg in self._constants for arg in node.args
        )
        # Arithmetic on constants is done in float64, as it is in a plan: position tables need it.
        if not is_constant or node.op in ELEMENTWISE_OPS:
            float_dtype = "float64" if is_constant else self._dtypes["f32"]
            args = [
                arg.astype(float_dtype, copy=False) if arg.dtype in (np.float32, np.float64) else arg for arg in args
            ]
        result = self._apply_op(node, args)
        if not is_constant or node.dtype != "f32":
            result = result.astype(self._dtypes[node.dtype], copy=False)
        if self._runs_checks and (check := get_check(node)):
            _run_check(check, node.op, args, result)
        if is_constant:
            self._constants[node] = result
        return result

    def _apply_op(self, node: Node, args: list[Array]) -> Array:
        match node.op:
            case Op.LITERAL:
                return np.asarray(node.literal_value)
            case Op.IOTA:
                return np.arange(node.size)
            case Op.WEIGHT:
                return read_weight_values(node)
            case Op.CONSTANT:
                return ReferenceInterpreter("float64").evaluate_nodes(
                    [node.get_attributes(ConstantAttributes).expression], {}
                )[0]
            case Op.STATE | Op.RECURRENT_STATE:
                return self.state.setdefault(node, np.zeros(node.shape, self._dtypes[node.dtype]))
            case Op.RESHAPE:
                return args[0].reshape(node.shape)
            case Op.BROADCAST:
                return np.broadcast_to(args[0], node.shape)
            case Op.TRANSPOSE:
                return args[0].transpose(node.permutation)
            case Op.SLICE:
                starts, steps = node.get_attributes(SliceAttributes)
                slices = tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))
                return args[0][slices][tuple(map(slice, node.shape))]
            case Op.PAD:
                axis, leading_count, mode = node.get_attributes(PadAttributes)
                widths = [(0, 0)] * len(node.shape)
                widths[axis] = leading_count, node.shape[axis] - args[0].shape[axis] - leading_count
                return np.asarray(np.pad(args[0], widths, mode))
            case Op.WINDOW:
                windows = np.lib.stride_tricks.sliding_window_view(args[0], node.shape[node.axis + 1], node.axis)
                return np.moveaxis(windows, -1, node.axis + 1)
            case Op.CONCATENATE:
                return np.concatenate(args, node.axis)
            case Op.GATHER:
                indices = np.where(args[1] < 0, args[1] + args[0].shape[node.axis], args[1])
                return np.asarray(np.take(args[0], indices, node.axis, mode="clip"))
            case Op.REDUCE:
                return np.asarray(getattr(np, node.reduction_kind.value)(args[0], axis=-1))
            case Op.SCAN:
                return scan_scatter.compute_scan(node.reduction_kind, args[0])
            case Op.SEGMENT_REDUCE:
                return scan_scatter.reduce_segments(node.reduction_kind, args[0], args[-1], node.dtype)
            case Op.FFT:
                spectrum = np.fft.fft(args[0] + np.complex128(1j) * args[1])
                return np.stack([spectrum.real, spectrum.imag], -1)
            case Op.SORT | Op.ARGSORT:
                return np.asarray(getattr(np, str(node.op))(args[0], stable=True))
            case Op.SCATTER:
                wraps_negative_indices = node.get_attributes(ScatterAttributes).wraps_negative_indices
                return scan_scatter.scatter_add(args[0], args[1], node.shape[0], wraps_negative_indices)
            case Op.LOOP_RESULT:
                return np.asarray(args[0][node.get_attributes(LoopResultAttributes).variable_index])
            case Op.ELEMENTWISE_LOOP:
                body, result_index = node.get_attributes(ElementwiseLoopAttributes)
                variable_count = len(body.next_values)
                operands = dict(zip(body.parameters[variable_count:], args[variable_count:], strict=True))
                state = self._run_iterations(
                    body.parameters[:variable_count], body.next_values, body.trip_count, args, operands
                )
                return np.broadcast_to(state[result_index], node.shape)
            case Op.MATMUL:
                return compute_matmul(args[0], args[1])
            case Op.QUANTIZE_ACTIVATIONS:
                return args[0]
            case Op.ATTENTION | Op.BATCHED_ATTENTION | Op.PAGED_ATTENTION:
                return compute_attention(node, args, self.evaluate_nodes)
            case Op.SELECT_KEYS:
                return compute_key_selection(node, args)
            case Op.RECENT:
                return recurrent.compute_recent(*args)
            case Op.RECURRENCE:
                return recurrent.compute_recurrence(name_operands(node.op, args))
            case Op.SAMPLE:
                rows = zip(args[0], args[2].tolist(), args[3].tolist(), strict=True)
                return np.array(
                    [sample_token(logits, *settings, *random_state) for logits, settings, random_state in rows]
                )
        return np.asarray(ELEMENTWISE_FUNCTIONS[node.op].numpy_function(*args))

    def _get_cache(self, node: Node) -> Array:
        cache = node.get_attributes(KVCacheAttributes)
        if cache not in self.state:
            dtype = "float16" if cache.format == "F16" else self._dtypes["f32"]
            self.state[cache] = np.zeros((cache.kv_slot_count, *node.shape[1:]), dtype)
        return self.state[cache]

    def _append_to_cache(self, node: Node, rows: Array, slot_mapping: Array) -> Array:
        """Write `rows` to the cache of `node` at `slot_mapping`, and return the whole cache."""
        cache, is_int8 = self._get_cache(node), node.get_attributes(KVCacheAttributes).format == "I8"
        cache[slot_mapping] = int8_cache.dequantize_kv(int8_cache.quantize_kv(rows)) if is_int8 else rows
        return cache


class CompletedRunFuture(NamedTuple):
    outputs: dict[str, Array]

    def result(self) -> dict[str, Array]:
        return self.outputs


class ReferenceExecutable:
    def __init__(self, interpreter: ReferenceInterpreter, graph: Graph) -> None:
        self._interpreter = interpreter
        self._graph = graph
        self._inputs: dict[str, Array] = {}

    def submit(
        self, inputs: Mapping[str, Array], feed: Mapping[str, tuple[Any, str]] | None = None
    ) -> CompletedRunFuture:
        graph = self._graph
        self._inputs |= {
            **inputs,
            **{name: future.result()[output_name] for name, (future, output_name) in (feed or {}).items()},
        }
        known_values = {
            node: np.asarray(self._inputs[name], NUMPY_DTYPES[node.dtype]) for name, node in graph.inputs.items()
        }
        results = self._interpreter.evaluate_nodes(graph.roots, known_values)
        values = dict(zip(graph.roots, results, strict=True))

        def copy_value(node: Node) -> Array:
            with np.errstate(over="ignore"):
                return np.array(values[node], NUMPY_DTYPES[node.dtype])

        self._interpreter.state.update({state: copy_value(node) for state, node in graph.state_updates.items()})
        return CompletedRunFuture(
            {name: copy_value(node) for name, node in graph.outputs.items() if node.op is not Op.KV_CACHE}
        )


def is_fixed_point(state: Iterable[Array], next_state: Iterable[Array]) -> bool:
    """Return whether an iteration left every bit of `state` unchanged, so that further ones would too."""
    return all(old.tobytes() == new.tobytes() for old, new in zip(state, next_state, strict=True))


def _run_check(check: Check, op: Op, args: Sequence[Array], result: Array) -> None:
    """Raise the error of `check` if any element fails. Mirrors planner/codegen/runtime_checks.wgsl."""
    match op:
        case Op.CHECK:
            failure_mask = ~args[1]
        case Op.CHECK_RANGE:
            failure_mask = result != args[0]
        case Op.TO_I32:
            failure_mask = result != np.trunc(args[0], dtype=np.float64)
        case _:
            failure_mask = result != ELEMENTWISE_FUNCTIONS[op].numpy_function(*(arg.astype(np.int64) for arg in args))
    if failure_mask.any():
        raise check.create_error(int(args[0][failure_mask][0]) if op is Op.CHECK_RANGE else 0)


def compute_matmul(x: Array, w: Array) -> Array:
    rows = x.reshape(*w.shape[:-2], -1, x.shape[1]) if w.ndim == 3 else x
    return np.asarray(rows @ w.swapaxes(-1, -2)).reshape(len(x), w.shape[-2])


def read_weight_values(node: Node) -> Array:
    tensor, first_row = node.get_attributes(WeightAttributes)
    start = first_row * (node.size // node.shape[0]) if node.shape else 0
    return np.asarray(tensor.read_values()).reshape(-1)[start : start + node.size].reshape(node.shape)
