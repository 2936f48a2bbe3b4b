"""Traces the `score`, `mask` and `sinks` arguments of attention into one scalar subgraph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specs.builtins.arguments import as_array
from specs.ir import builders
from specs.ir.attributes import NameAttributes
from specs.ir.check_insertion import insert_checks
from specs.ir.graph import DebugInfo, Graph, Node, ScoreFunction, create_node, sort_topologically
from specs.ir.interval_analysis import Interval
from specs.ir.op_definitions import ELEMENTWISE_OPS
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import get_check
from specs.support.errors import SourceLocation, UserError

MASKED_SCORE = -1e31  # far below the initial running maximum of a softmax, and finite for shader compilers
MAX_SCORE_FUNCTION_NODES = 100  # kernels inline the function once per score of a tile

BlockCaller = Callable[[Any, list[Node]], Any]  # calls a block with positional arguments

_SCORE = create_node(Op.INPUT, (), (), "f32", NameAttributes("attention score"))
_HEAD, _QUERY, _KEY = (
    create_node(Op.INPUT, (), (), "i32", NameAttributes(f"attention {name}")) for name in ("head", "query", "key")
)
_PARAMETERS = (_SCORE, _HEAD, _QUERY, _KEY)


def trace_score_function(
    call_block: BlockCaller, score: Any, mask: Any, sinks: Any, score_shape: tuple[int, int, int]
) -> tuple[ScoreFunction | None, list[Node]]:
    """Return the score function, or None if all three arguments are null, and the arrays that it captures.

    `score_shape` bounds the head, the query position and the key position.
    """
    results = {"score": _SCORE}
    if score is not None:
        results["score"] = builders.cast(_require_scalar("score", call_block(score, [*_PARAMETERS])), "f32")
    if mask is not None:
        is_visible = _require_scalar("mask", call_block(mask, [_HEAD, _QUERY, _KEY]))
        if is_visible.dtype != "bool":
            raise UserError(f"attention: the mask block must return bool, got {is_visible.type}")
        results["score"] = builders.elementwise(Op.WHERE, is_visible, results["score"], MASKED_SCORE)
    if sinks is not None:
        sink_scores = builders.cast(as_array(sinks), "f32")
        if sink_scores.shape != score_shape[:1]:
            raise UserError(f"sinks must be f32[{score_shape[0]}], one per query head, got {sink_scores.type}")
        results["sink"] = builders.gather(sink_scores, _HEAD, 0)
    if results == {"score": _SCORE}:
        return None, []
    return _extract_subgraph(_remove_checks(results, score_shape))


def _require_scalar(argument_name: str, value: Any) -> Node:
    node = as_array(value)
    if node.shape:
        raise UserError(f"attention: the {argument_name} block must return a scalar, got {node.type}")
    return node


def _find_body_nodes(results: Mapping[str, Node]) -> list[Node]:
    """Return the nodes below `results` that depend on a parameter, in topological order."""
    dependent_nodes = dict.fromkeys(_PARAMETERS)
    for node in sort_topologically(results.values()):
        if any(arg in dependent_nodes for arg in node.args):
            dependent_nodes[node] = None
    return list(dependent_nodes)[len(_PARAMETERS) :]


def _remove_checks(results: Mapping[str, Node], score_shape: Sequence[int]) -> Mapping[str, Node]:
    """Return `results` without run-time checks. Raise UserError unless interval analysis proves them unnecessary.

    Kernels also evaluate the function on pairs that they mask, for which a check must not fail.
    """
    intervals = {
        node: Interval(0, max(0, length - 1)) for node, length in zip(_PARAMETERS[1:], score_shape, strict=True)
    }
    debug_info = dict.fromkeys(_find_body_nodes(results), DebugInfo("score", SourceLocation("", 0, "")))
    checked_results = insert_checks(Graph({}, results, debug_info=debug_info), intervals).outputs
    for node in filter(get_check, _find_body_nodes(checked_results)):
        requirement = (
            f"an index must be provably from {node.args[1].literal_value} to {node.args[2].literal_value}"
            if node.op is Op.CHECK_RANGE
            else "an i32 result must be provably valid"
        )
        raise UserError(
            f"in a score or mask block, {requirement} for {score_shape[1]:,} query and {score_shape[2]:,} key "
            "positions; limit the operands with clip(...), or compute in f32"
        )
    return checked_results


def _extract_subgraph(results: Mapping[str, Node]) -> tuple[ScoreFunction, list[Node]]:
    """Replace each value that depends on no parameter by a new parameter. Return the function and those values.

    Literals are captured too, so that the analyses of symbolic sizes see them as operands.
    """
    body_nodes = _find_body_nodes(results)
    if len(body_nodes) > MAX_SCORE_FUNCTION_NODES:
        raise UserError(
            f"the score and mask blocks may have at most {MAX_SCORE_FUNCTION_NODES} operations, got {len(body_nodes)}"
        )
    replacements = {parameter: parameter for parameter in _PARAMETERS}
    captured_arrays: list[Node] = []

    def replace_operand(node: Node) -> Node:
        if node not in replacements:
            name = NameAttributes(f"captured array {len(captured_arrays)}")
            replacements[node] = create_node(Op.INPUT, (), node.shape, node.dtype, name)
            captured_arrays.append(node)
        return replacements[node]

    for node in body_nodes:
        if node.shape or not (node.op in ELEMENTWISE_OPS or node.op is Op.GATHER):
            raise UserError(
                f"a score or mask block may only compute scalars from its parameters, got {node.op} to {node.type}; "
                "index all axes of an array at once, as in table[head, key]"
            )
        replacements[node] = node.with_args(tuple(map(replace_operand, node.args)))
    score = replace_operand(results["score"])
    function = ScoreFunction(
        parameters=tuple(replacements[node] for node in (*_PARAMETERS, *captured_arrays)),
        nodes=tuple(replacements[node] for node in body_nodes),
        score=score,
        sink=replacements[results["sink"]] if "sink" in results else None,
    )
    return function, captured_arrays
