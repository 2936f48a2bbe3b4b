"""Traces NaN and infinity back to the operation that produced them."""

from collections.abc import Iterable

import numpy as np

from executors.interface import Array
from executors.verification.check_result import Mismatch
from executors.verification.differences import find_argmax_index
from executors.verification.reference_evaluation import find_streamed_weight_index, iterate_row_blocks
from planner.explain.kernel_contents import get_debug_info
from specs.ir.attributes import ReductionAttributes, ReductionKind
from specs.ir.graph import Graph, Node
from specs.ir.opcodes import Op


class NonFiniteTracker:
    """Maps non-finite values to their origin. Ignores discarded values, and infinities in specs or inputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._origins: dict[Node, Mismatch] = {}

    def find_first_origin(self, nodes: Iterable[Node]) -> Mismatch | None:
        """Return the recorded origin of the first of `nodes` that has one, or None."""
        return next((self._origins[node] for node in nodes if node in self._origins), None)

    def record_value(self, node: Node, value: Array, args: list[Array]) -> None:
        """Record the origin of any non-finite element in `value`, the result of `node` on `args`."""
        is_finite = np.isfinite(value).all()
        # An argmax over NaN returns a finite index, but still inherits its argument's origin.
        if is_finite and node.attributes != ReductionAttributes(ReductionKind.ARGMAX):
            return
        if inherited_origin := self.find_first_origin(node.args):
            self._origins[node] = inherited_origin
        elif not is_finite and (origin := self._detect_origin(node, value, args)):
            self._origins[node] = origin

    def _detect_origin(self, node: Node, value: Array, args: list[Array]) -> Mismatch | None:
        """Return a mismatch if `node` introduces a non-finite value, as opposed to propagating one from `args`."""
        weight_index = find_streamed_weight_index(node)
        if weight_index is not None and not all(
            np.isfinite(rows).all() for rows in iterate_row_blocks(node.args[weight_index])
        ):
            return self._create_weight_mismatch(node.args[weight_index])
        if node.op is Op.WEIGHT:
            return self._create_weight_mismatch(node)
        if not args:
            # A constant-folded mask may be infinite by design.
            invalid_mask = np.isnan(value) & (node.op is Op.CONSTANT)
        elif all(np.isfinite(arg).all() for arg in args):
            invalid_mask = ~np.isfinite(value)
        else:
            invalid_mask = np.isnan(value) & (not any(np.isnan(arg).any() for arg in args))
        if not invalid_mask.any():
            return None
        first_index, operation = (
            find_argmax_index(invalid_mask),
            node.reduction_kind if node.op is Op.REDUCE else node.op,
        )
        details = {
            "First occurrence": f"{value[first_index]} at {list(first_index)} of {node.type}, from {operation}",
            "Non-finite": f"{int(invalid_mask.sum()):,} of {invalid_mask.size:,} elements",
            "Cause": "the spec or its inputs, not the plan: the NumPy reference has the same result",
        }
        return self._create_mismatch(node, "is the first value that is not finite", details)

    def _create_weight_mismatch(self, weight: Node) -> Mismatch:
        tensor = weight.tensor
        cause = f"the tensor {tensor.name} of {tensor.path}; download or convert it again"
        return self._create_mismatch(weight, "holds values that are not finite", {"Cause": cause})

    def _create_mismatch(self, node: Node, problem: str, details: dict[str, str]) -> Mismatch:
        name, location = get_debug_info(node, self._graph) or (str(node.op), None)
        return Mismatch(name, location, problem, details)
