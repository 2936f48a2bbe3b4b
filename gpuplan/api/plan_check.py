"""Verifies a plan against its spec, in three stages.

Each dispatch group must agree with the reference on that group's actual inputs, a full run with those groups, and the
rewritten graph with the spec's. Comparing only the outputs would need a tolerance that covers all accumulated rounding.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from executors.interface import Array
from executors.runtime.executable import Executable
from executors.verification.buffer_inspection import (
    find_cache_buffers,
    randomize_encoder_caches,
    read_value,
    run_dispatches,
)
from executors.verification.check_result import CheckResult, ElementMismatch, Mismatch, RelativeError
from executors.verification.differences import (
    compute_max_abs,
    compute_relative_error,
    count_large_errors,
    describe_mismatch,
    find_worst_mismatch,
)
from executors.verification.error_bounds import BoundedValue, create_exact_value, evaluate_with_error_bound
from executors.verification.nonfinite import NonFiniteTracker
from executors.verification.reference_evaluation import (
    apply_op,
    evaluate_streaming,
    find_streamed_weight_index,
    get_cache_input_name,
)
from gpuplan.api.check_workloads import compile_for_check
from gpuplan.api.model import Model
from gpuplan.diagnostics.workload import Workload
from planner.explain.kernel_contents import get_computed_names, get_debug_info
from planner.explain.text import format_config
from planner.layouts.storage import get_storage_format
from planner.plan.physical_plan import DispatchGroup, Plan
from planner.rules.registry import rewrite_graph
from planner.rules.rewriter import Precision
from specs.ir.graph import Graph, Node, strip_indices, strip_reshapes
from specs.ir.op_definitions import TEMPLATE_OPS
from specs.ir.opcodes import Op

REWRITE_TOLERANCE = 1e-7  # relative to the largest value; both graphs run in float64, and rules only reorder arithmetic
WorstMismatch = tuple[ElementMismatch, int]  # the worst element, and the number of mismatched elements


def check_plan(model: Model, workload: Workload) -> CheckResult:
    executable, inputs = compile_for_check(model, workload.graph, workload.kv_length), workload.generate_inputs()
    plan, precision = executable.plan, model.executable_cache.options.precision
    title = f"{workload.title}, on {plan.profile.name}"
    checker, encoder_caches = _DispatchChecker(executable, inputs), randomize_encoder_caches(executable)
    checker.device_values |= encoder_caches
    if mismatch := checker.find_first_mismatch():
        return CheckResult(title, mismatch, checker.verified_count, checker.max_error)
    outputs, cache_buffers = executable.submit(inputs).read_outputs(), find_cache_buffers(plan, Op.KV_CACHE)
    for name, node in plan.graph.outputs.items():
        if node in cache_buffers:
            outputs[name] = read_value(executable, cache_buffers[node], node)
    inputs |= {get_cache_input_name(node): array for node, array in encoder_caches.items()}
    expected = _evaluate_roots(workload.graph, inputs)
    mismatch = _find_run_mismatch(plan, outputs, checker.device_values) or _find_rewrite_mismatch(
        workload.graph, plan, precision, inputs, expected
    )
    output_error = max(
        RelativeError(compute_relative_error(array, expected[name]), name) for name, array in outputs.items()
    )
    return CheckResult(
        title, mismatch, checker.verified_count, checker.max_error, output_error, checker.inconclusive_counts
    )


class _DispatchChecker:
    """Runs a plan one dispatch group at a time.

    The reference reads weights from the checkpoint, so a faulty upload shows in the first dispatch that reads them.
    """

    def __init__(self, executable: Executable, inputs: Mapping[str, Array]) -> None:
        self._executable = executable
        self._plan = plan = executable.plan
        self._non_finite_tracker = NonFiniteTracker(plan.graph)
        self.device_values = {node: inputs[name] for name, node in plan.graph.inputs.items()}
        self.verified_count = 0
        self.max_error = RelativeError(0, "")
        self.inconclusive_counts: Counter[str] = Counter()
        executable.write_inputs(inputs)

    def find_first_mismatch(self) -> Mismatch | None:
        plan = self._plan
        roots = dict.fromkeys(map(strip_reshapes, plan.graph.roots))
        last_use = {
            node: index
            for index, dispatch in enumerate(plan.dispatches)
            for node in dispatch.values
            if node not in roots
        }
        order, position = plan.schedule.order, 0
        for group in plan.fusion_groups:
            # Only a loop's first iteration is checked. The others run unchecked, before the dispatch after the loop.
            start = next(
                index
                for index in range(position, len(order))
                if plan.schedule.bound_dispatches[order[index]][0] == group.dispatch_indices[0]
            )
            run_dispatches(self._executable, range(position, start))
            position = start + len(group.dispatch_indices)
            if mismatch := self._check_group(group, range(start, position)):
                return mismatch
            self.device_values = {
                node: array
                for node, array in self.device_values.items()
                if last_use.get(node, np.inf) >= group.dispatch_indices.stop
            }
        return self._non_finite_tracker.find_first_origin(roots)

    def _check_group(self, group: DispatchGroup, positions: range) -> Mismatch | None:
        """Run `group`, at `positions` of the schedule, and return the first mismatch in its outputs, or None."""
        buffer_indices = self._read_loop_values(self._plan.schedule.order[positions.start : positions.stop])
        run_dispatches(self._executable, positions)
        expected = self._evaluate_group(group)
        for node in filter(group.outputs.__contains__, expected):
            self.device_values[node] = actual = read_value(self._executable, buffer_indices[node], node)
            if worst_mismatch := find_worst_mismatch(actual, *expected[node]):
                non_finite_origin = self._non_finite_tracker.find_first_origin([node])
                return non_finite_origin or _create_dispatch_mismatch(
                    self._plan, group, node, worst_mismatch, actual.size
                )
            self.verified_count += 1
            name = _get_value_name(node, self._plan.graph)
            compared_rows = slice(-1) if node.op is Op.KV_CACHE else ...  # padding tokens race for a cache's last slot
            arrays = actual[compared_rows], expected[node].value[compared_rows]
            self.max_error = max(self.max_error, RelativeError(compute_relative_error(*arrays), name))
            self.inconclusive_counts += Counter({name: count_large_errors(*arrays)})
        return None

    def _read_loop_values(self, bound_indices: Sequence[int]) -> dict[Node, int]:
        """Read the loop variables and results that these dispatches use. Return the buffer index of every value."""
        buffer_indices: dict[Node, int] = {}
        for bound_index in bound_indices:
            dispatch_index, bindings = self._plan.schedule.bound_dispatches[bound_index]
            values = self._plan.dispatches[dispatch_index].values
            buffer_indices |= {node: index for node, index in zip(values, bindings, strict=True) if node}
        for node, buffer_index in buffer_indices.items():
            if node.op in (Op.LOOP_VARIABLE, Op.LOOP_RESULT):
                self.device_values[node] = read_value(self._executable, buffer_index, node)
        return buffer_indices

    def _evaluate_group(self, group: DispatchGroup) -> dict[Node, BoundedValue]:
        """Return the reference value and the error bound of each node in `group`."""
        configs = [self._plan.dispatches[index].kernel.config for index in group.dispatch_indices]
        kernel_formats = [name for name in ("int8", "f16") if any(config.get(name) for config in configs)]
        values: dict[Node, BoundedValue] = {}
        for node in group.nodes:
            values |= {
                arg: BoundedValue(apply_op(arg, []), apply_op(arg, []))
                for arg in node.args
                if arg.op is Op.RECURRENT_STATE
            }
            weight_index = find_streamed_weight_index(node)
            args = [
                values.get(arg) or self._get_group_input(arg)
                for index, arg in enumerate(node.args)
                if index != weight_index
            ]
            values[node] = (
                evaluate_with_error_bound(node, args, "int8" in kernel_formats or node in group.outputs, kernel_formats)
                if args
                else self._get_group_input(node)
            )
            self._non_finite_tracker.record_value(node, values[node].value, [arg.value for arg in args])
        return values

    def _get_group_input(self, node: Node) -> BoundedValue:
        if node in self.device_values:
            return create_exact_value(self.device_values[node])
        value = apply_op(node, [])
        self._non_finite_tracker.record_value(node, value, [])
        return create_exact_value(value)


def _get_value_name(node: Node, graph: Graph) -> str:
    debug_info = get_debug_info(node, graph)
    return debug_info.name if debug_info else str(node.op)


def _create_dispatch_mismatch(
    plan: Plan, group: DispatchGroup, node: Node, worst_mismatch: WorstMismatch, element_count: int
) -> Mismatch:
    graph, dispatch_index = plan.graph, group.dispatch_indices[0]
    kernel = plan.dispatches[dispatch_index].kernel
    name, location = get_debug_info(node, graph) or (str(node.op), None)
    names_by_node = get_computed_names(group, graph)
    names = list(dict.fromkeys(names_by_node.values()))
    template_name = next(
        (names_by_node[group_node] for group_node in names_by_node if group_node.op in TEMPLATE_OPS), name
    )
    tile_sizes = "".join(f", {key}={value}" for key, value in kernel.config.items() if key != "int8")
    hints = [f"avoid({strip_indices(template_name)}, {kernel.variant}{tile_sizes})"]
    if len(names) > 1:  # materializing an intermediate value narrows the search
        cut_name = (
            template_name if template_name != name else next(other_name for other_name in names if other_name != name)
        )
        hints.append(f"cut({cut_name})")
    storage_format, is_cache = get_storage_format(node), node.op is Op.KV_CACHE
    if is_cache and storage_format == "F16" and abs(worst_mismatch[0].expected) > np.finfo(np.float16).max.item():
        hints = ["skip(halve_caches)"]
    details = {
        "Step": f"dispatch {dispatch_index + 1} of {len(plan.dispatches)}, which computes {', '.join(names)}",
        "Kernel": f"{kernel.variant} {format_config(kernel.config)}",
        "Value": f"{node.type}, stored as {storage_format.lower()}{' in a cache, by slot' * is_cache}",
        **describe_mismatch(worst_mismatch, element_count, "on the device", "in NumPy"),
    }
    return Mismatch(
        name, location, "diverges from the reference", details, dispatch_index, worst_mismatch[0], tuple(hints)
    )


def _find_run_mismatch(
    plan: Plan, outputs: Mapping[str, Array], stepwise_values: Mapping[Node, Array]
) -> Mismatch | None:
    """Return the first mismatch between a full run's `outputs` and `stepwise_values`, or None."""
    for name, node in plan.graph.outputs.items():
        if not node.size:
            continue
        if worst_mismatch := find_worst_mismatch(
            outputs[name], stepwise_values[strip_reshapes(node)].reshape(outputs[name].shape), 0
        ):
            details = describe_mismatch(worst_mismatch, node.size, "in a full run", "in a stepwise run")
            details["Cause"] = "a kernel has a race, or a later step overwrites this value's buffer"
            _, location = get_debug_info(node, plan.graph) or (name, None)
            return Mismatch(name, location, "is nondeterministic", details, worst_element=worst_mismatch[0])
    return None


def _get_named_roots(graph: Graph) -> dict[str, Node]:
    return {**graph.outputs, **{f"{state.name}.next": node for state, node in graph.state_updates.items()}}


def _evaluate_roots(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    roots = _get_named_roots(graph)
    return dict(zip(roots, evaluate_streaming(list(roots.values()), inputs, "float64"), strict=True))


def _find_rewrite_mismatch(
    graph: Graph, plan: Plan, precision: Precision, inputs: Mapping[str, Array], expected: Mapping[str, Array]
) -> Mismatch | None:
    """Return the first mismatch of `plan.graph` with `expected`, with a `skip` hint for each rule that causes it."""

    def find_changed_root(rewritten_graph: Graph) -> tuple[str, WorstMismatch] | None:
        for name, array in _evaluate_roots(rewritten_graph, inputs).items():
            tolerance = REWRITE_TOLERANCE * compute_max_abs(expected[name]) * (array.dtype.kind == "f")
            if worst_mismatch := find_worst_mismatch(array, expected[name], tolerance):
                return name, worst_mismatch
        return None

    changed_root = find_changed_root(plan.graph) if plan.rule_counts else None
    if changed_root is None:
        return None
    name, worst_mismatch = changed_root
    hints = tuple(
        f"skip({rule})"
        for rule in plan.rule_counts
        if not find_changed_root(rewrite_graph(graph, plan.profile.limits, precision, [rule])[0])
    )
    details = describe_mismatch(worst_mismatch, expected[name].size, "after rewriting", "before rewriting")
    details["Rules"] = ", ".join(plan.rule_counts)
    _, location = get_debug_info(_get_named_roots(graph)[name], graph) or (name, None)
    return Mismatch(
        name, location, "is changed by a rewrite rule", details, worst_element=worst_mismatch[0], hints=hints
    )
