"""The serialized form of ops and attributes, in saved plans (format 1) and in the fingerprints of stored timings.

Users' files depend on this text byte for byte, so it does not follow the names in the IR.
"""

from planner.fusion.nodes import StructuralKey
from specs.ir.attributes import (
    AxisAttributes,
    Check,
    KeySelectionAttributes,
    LoopVariableAttributes,
    PadAttributes,
    RecurrentAttributes,
    ReductionAttributes,
    ScatterAttributes,
    SliceAttributes,
    TransposeAttributes,
    Unchecked,
)
from specs.ir.graph import AttentionAttributes, Attributes, ElementwiseLoopAttributes, ScoreFunction
from specs.ir.opcodes import Op

_STORED_OP_NAMES = {
    Op.MATMUL: "product",
    Op.GATHER: "take",
    Op.QUANTIZE_ACTIVATIONS: "round",
    Op.ELEMENTWISE_LOOP: "orbit",
    Op.KV_CACHE: "cache",
    Op.BATCHED_ATTENTION: "attention",
    Op.PAGED_ATTENTION: "attention",
}


def serialize_op(op: Op) -> str:
    return _STORED_OP_NAMES.get(op) or str(op)


def serialize_structural_key(key: StructuralKey) -> str:
    entries = [
        ", ".join(
            [repr(serialize_op(op)), repr(shape), repr(dtype), _serialize_attributes(attributes), *map(str, arg_ids)]
        )
        for op, shape, dtype, attributes, arg_ids in key.members
    ]
    entries += [", ".join(map(repr, source)) for source in key.sources]
    return f"({', '.join(f'({entry})' for entry in entries)}{',' * (len(entries) == 1)})"


def _serialize_score_function(function: ScoreFunction) -> str:
    return f", score=<{' '.join(serialize_op(node.op) for node in function.nodes)}>, sink={bool(function.sink)}"


def _serialize_attributes(attributes: Attributes | str) -> str:
    match attributes:
        case AxisAttributes(value) | TransposeAttributes(value) | ScatterAttributes(value) | RecurrentAttributes(value):
            return repr(value)
        case ReductionAttributes(kind):
            return repr(kind.value)
        case SliceAttributes(starts, steps):
            return repr((starts, steps))
        case PadAttributes(axis, before, mode):
            return f"Padding(axis={axis}, before={before}, mode={mode!r})"
        case AttentionAttributes(scale, causal, window, function, has_selection, has_last_keys=has_last_keys):
            extensions = (_serialize_score_function(function) if function else "") + ", selected" * has_selection
            extensions += ", last_keys" * has_last_keys
            return f"Attention(scale={scale!r}, causal={causal}, window={window}{extensions})"
        case KeySelectionAttributes(block_size, block_count):
            return repr((block_size, block_count))
        case LoopVariableAttributes(loop_scope, variable_index):
            return f"Slot(time={loop_scope}, ordinal={variable_index})"
        case ElementwiseLoopAttributes(body, variable_index):
            op_names = " ".join(serialize_op(node.op) for node in body.nodes)
            return f"Orbit(recurrence=<{body.trip_count} times {op_names}>, ordinal={variable_index})"
        case Check(_, _, slot):
            return f"Check({slot})"
        case Unchecked():
            return "'unchecked'"
    assert attributes is None or isinstance(attributes, str), f"no serialized form for {attributes!r}"
    return repr(attributes)
