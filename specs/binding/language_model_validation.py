"""The requirements on a language model's spec, under which one graph serves prefill, decode and batches."""

import ast
from collections.abc import Iterator, Sequence

from specs.binding.symbolic_sizes import ROW_MIXING, SIZE_DEPENDENCE, STATE_SUGGESTION
from specs.ir.axis_rules import RowAxis
from specs.ir.batch_metadata import BatchShape
from specs.ir.graph import Graph, Node, find_index_bounds, sort_topologically
from specs.ir.image_spans import IMAGE_MASK_INPUT
from specs.ir.interval_analysis import Interval
from specs.ir.op_definitions import STATEFUL_OPS
from specs.ir.opcodes import Op
from specs.ir.row_analysis import RowAnalysis, is_symbolic
from specs.ir.sampling import FEATURES
from specs.parser.syntax_tree import Spec
from specs.support.errors import SpecError

_UNCACHED_ATTENTION = "attention without a KV cache cannot read tokens of earlier steps; pass cache(k) and cache(v)"
_RESHAPE_SUGGESTION = "reshape preserves the element order, so move the axis T with transpose(...)"
_POSITION_DEPENDENCE = "the expression depends on the token index within a step; use the input `positions: i32[T]`"


def check_language_model_inputs(spec: Spec) -> None:
    for name, declaration in spec.inputs.items():
        axes = [ast.unparse(axis.tree) for axis in declaration.shape]
        dtype = "bool" if name == IMAGE_MASK_INPUT else "i32"
        if name in (FEATURES, *spec.image_input_names):
            if declaration.dtype != "f32" or len(axes) != 2 or axes[:1] != [*spec.size_names]:
                owner = "a draft head" if name == FEATURES else "a language model"
                raise SpecError(f"{owner} must declare `{name}: f32[T, width]`", declaration.location)
        elif declaration.dtype != dtype or len(axes) != 1 or axes != [*spec.size_names]:
            message = f"a language model must declare `{name}: {dtype}[T]`; all sequences are packed along the axis T"
            raise SpecError(message, declaration.location)


def check_language_model_outputs(spec: Spec, graph: Graph, batch: BatchShape) -> None:
    for name in spec.step_outputs:
        node = graph.outputs[name]
        if node.dtype != "f32" or len(node.shape) != 2 or node.shape[0] != batch.token_count:
            message = f"{name} must be f32[T, {'vocabulary' if name == 'logits' else 'width'}], not {node.type}"
            raise SpecError(message, spec.declarations[name].location)
    for state in graph.state_updates:
        message = "use cache(...), recent(...) or recurrence(...)"
        raise SpecError(
            f"`state` is not supported in a language model; {message}", spec.declarations[state.name].location
        )


def check_encoder_reads(spec: Spec, graph: Graph, cached_rows: Sequence[Node]) -> None:
    """Raise SpecError if `cached_rows` depend on a step, or if the logits read an encoder's output without a cache."""

    def is_encoded(node: Node) -> bool:
        return node.op is Op.INPUT and node.name in spec.encoded_names

    def is_per_step(node: Node) -> bool:
        return node.op in STATEFUL_OPS or (node.op is Op.INPUT and not is_encoded(node))

    for rows in cached_rows:
        if any(map(is_per_step, sort_topologically([rows]))):
            message = "the argument of encoder_cache(...) may depend only on the encoder's outputs and on weights"
            raise SpecError(message, graph.debug_info[rows].location)
    for node in graph.list_nodes():
        for encoded in filter(is_encoded, node.args):
            message = f"a step can read {encoded.name} only in attention(q, encoder_cache(k), encoder_cache(v))"
            raise SpecError(message, graph.debug_info[node].location)


def check_encoder_row_independence(spec: Spec, graph: Graph, other_graph: Graph) -> None:
    """Raise SpecError if two graphs of a step differ. They were bound for different row counts of the encoder."""
    other_nodes = set(other_graph.list_nodes())
    for node in graph.list_nodes():
        if node not in other_nodes:
            message = f"a step cannot depend on the row count of {spec.encoded_names[0]}, which differs by request"
            raise SpecError(message, graph.debug_info[node].location)


def get_vocabulary_size(graph: Graph) -> int:
    return find_index_bounds(graph).get("tokens", graph.outputs["logits"].shape[1])


def get_input_intervals(graph: Graph, batch: BatchShape) -> dict[Node, Interval]:
    """Return the value intervals of the tokens and their positions, which the host validates."""
    return {
        graph.inputs["tokens"]: Interval(0, get_vocabulary_size(graph) - 1),
        batch.create_field_node("positions"): Interval(0, batch.context_length - 1),
        batch.create_field_node("rotary_positions"): Interval(0, batch.context_length - 1),
    }


def check_token_independence(graph: Graph, batch: BatchShape) -> None:
    """Raise SpecError if the row dependence analysis finds a cross-token dependency in the logits.

    `graph` has a symbolic token count, represented by the prime `batch.token_count`.
    """
    logits, metadata = graph.outputs["logits"], batch.create_input_node()
    analysis = RowAnalysis(
        [(logits, RowAxis(0))], batch.token_count, lambda node, _: [] if metadata in node.args else None
    )
    for node, message in _find_violations(analysis):
        raise SpecError(message, graph.debug_info.get(node, graph.debug_info[logits]).location)


def _find_violations(analysis: RowAnalysis) -> Iterator[tuple[Node, str]]:
    """Yield (node, error message) pairs. Cross-token dependencies come first, since they are the root cause."""
    prime = analysis.row_count
    # The nodes that depend on the whole token axis of an operand, excluding intermediate nodes that propagate it.
    cross_token_nodes = {
        user
        for node, users in analysis.whole_reads.items()
        if is_symbolic(node.size, prime)
        for user, row_axis in users
        if row_axis or user.size % prime
    }
    for node in analysis.nodes:
        if node in cross_token_nodes or node in analysis.mixing_nodes:
            yield node, _describe_mixing(node, analysis)
    for node in analysis.nodes:
        if node in analysis.positional_nodes:
            yield node, _POSITION_DEPENDENCE
        elif node.op is Op.LITERAL and node in analysis.whole_reads and is_symbolic(node.literal_value, prime):
            yield next(user for user in analysis.nodes if node in user.args), SIZE_DEPENDENCE


def _describe_mixing(node: Node, analysis: RowAnalysis) -> str:
    if not any(source.op is Op.INPUT for source in sort_topologically([node])):
        return SIZE_DEPENDENCE
    if node.op is Op.ATTENTION:
        return _UNCACHED_ATTENTION
    reshapes = [user for user in analysis.row_axes if user.op is Op.RESHAPE and node in (user, *user.args)]
    return f"{ROW_MIXING}; {_RESHAPE_SUGGESTION if reshapes else STATE_SUGGESTION}"
