"""The table that declares each op's operands, attribute type, shape rule and traits."""

from collections.abc import Callable, Mapping, Sequence
from enum import Flag, auto
from functools import cache
from types import NoneType, UnionType
from typing import NamedTuple, TypeVar

from specs.ir import shape_rules as rules
from specs.ir.attributes import (
    AxisAttributes,
    Check,
    KeySelectionAttributes,
    KVCacheAttributes,
    LiteralAttributes,
    LoopAttributes,
    LoopResultAttributes,
    LoopVariableAttributes,
    NameAttributes,
    PadAttributes,
    RecurrentAttributes,
    RecurrentStateAttributes,
    ReductionAttributes,
    ScatterAttributes,
    SliceAttributes,
    TransposeAttributes,
    Unchecked,
    WeightAttributes,
)
from specs.ir.graph import AttentionAttributes, ConstantAttributes, ElementwiseLoopAttributes, Node
from specs.ir.opcodes import Op

_ValueT = TypeVar("_ValueT")


class Trait(Flag):
    NONE = 0
    ELEMENTWISE = auto()
    COMPARISON = auto()  # element-wise, with a bool result
    VIEW = auto()  # only changes how its operand is indexed
    REINDEXING = auto()  # reads its operands at other flat indices than its own, even if their sizes are equal
    MATERIALIZED = auto()  # already in a buffer, so no kernel computes it
    UPLOADED = auto()  # the host fills its buffer once
    STATEFUL = auto()  # its buffer persists between runs, which write it
    STAGE = auto()  # a kernel computes it in a dedicated stage, not one element per thread
    TEMPLATE = auto()  # has dedicated kernel variants
    STREAMING = auto()  # a template op that reads each operand once, as it is computed, in dedicated dispatches
    ATTENTION = auto()


class OpDefinition(NamedTuple):
    # A name that ends in ? is optional. A last name that ends in * repeats, at least once if it is the only name.
    operand_names: tuple[str, ...]
    attribute_type: type | UnionType
    shape_rule: Callable[[Node], bool]
    traits: Trait


def _define_op(
    operand_names: str,
    attribute_type: type | UnionType | None,
    shape_rule: Callable[[Node], bool],
    traits: Trait = Trait.NONE,
) -> OpDefinition:
    return OpDefinition(tuple(operand_names.split()), attribute_type or NoneType, shape_rule, traits)


_TEMPLATE = Trait.TEMPLATE | Trait.REINDEXING
_STREAMING_TEMPLATE = _TEMPLATE | Trait.STREAMING
_ATTENTION_TEMPLATE = _TEMPLATE | Trait.ATTENTION
_OPTIONAL_CHECK = Check | Unchecked | None
_UNARY = _define_op("x", _OPTIONAL_CHECK, rules.is_valid_elementwise, Trait.ELEMENTWISE)
_BINARY = _define_op("x y", _OPTIONAL_CHECK, rules.is_valid_elementwise, Trait.ELEMENTWISE)
_COMPARISON = _define_op("x y", None, rules.is_valid_elementwise, Trait.ELEMENTWISE | Trait.COMPARISON)

OP_DEFINITIONS: Mapping[Op, OpDefinition] = {
    Op.INPUT: _define_op("", NameAttributes, rules.is_any_shape, Trait.MATERIALIZED),
    Op.STATE: _define_op("", NameAttributes, rules.is_any_shape, Trait.MATERIALIZED | Trait.STATEFUL),
    Op.WEIGHT: _define_op("", WeightAttributes, rules.is_valid_weight, Trait.MATERIALIZED | Trait.UPLOADED),
    Op.CONSTANT: _define_op("", ConstantAttributes, rules.is_valid_constant, Trait.MATERIALIZED | Trait.UPLOADED),
    Op.LITERAL: _define_op("", LiteralAttributes, rules.is_scalar),
    Op.IOTA: _define_op("", None, rules.is_vector),
    Op.RESHAPE: _define_op("x", None, rules.is_valid_reshape, Trait.VIEW),
    Op.BROADCAST: _define_op("x", None, rules.is_valid_broadcast, Trait.VIEW),
    Op.TRANSPOSE: _define_op("x", TransposeAttributes, rules.is_valid_transpose, Trait.VIEW | Trait.REINDEXING),
    Op.SLICE: _define_op("x", SliceAttributes, rules.is_valid_slice, Trait.VIEW | Trait.REINDEXING),
    Op.PAD: _define_op("x", PadAttributes, rules.is_valid_pad, Trait.VIEW | Trait.REINDEXING),
    Op.WINDOW: _define_op("x", AxisAttributes, rules.is_valid_window, Trait.VIEW | Trait.REINDEXING),
    Op.CONCATENATE: _define_op("parts*", AxisAttributes, rules.is_valid_concatenation, Trait.REINDEXING),
    Op.GATHER: _define_op("table indices", AxisAttributes, rules.is_valid_gather, Trait.REINDEXING),
    Op.REDUCE: _define_op("x", ReductionAttributes, rules.is_valid_reduction, Trait.STAGE),
    Op.SEGMENT_REDUCE: _define_op(
        "offsets first_segments? data", ReductionAttributes, rules.is_valid_segment_reduction, _STREAMING_TEMPLATE
    ),
    Op.SCAN: _define_op("x", ReductionAttributes, rules.has_first_operand_shape, _STREAMING_TEMPLATE),
    Op.SORT: _define_op("x", None, rules.has_first_operand_shape, _STREAMING_TEMPLATE),
    Op.ARGSORT: _define_op("x", None, rules.has_first_operand_shape, _STREAMING_TEMPLATE),
    Op.FFT: _define_op("real imag", None, rules.is_valid_fft, _STREAMING_TEMPLATE),
    Op.SCATTER: _define_op("indices updates", ScatterAttributes, rules.is_valid_scatter, _STREAMING_TEMPLATE),
    Op.MATMUL: _define_op("x w", None, rules.is_valid_matmul, _TEMPLATE),
    Op.QUANTIZE_ACTIVATIONS: _define_op("x", None, rules.has_first_operand_shape, Trait.STAGE),
    Op.LOOP: _define_op("values*", LoopAttributes, rules.is_valid_loop, Trait.MATERIALIZED),
    Op.LOOP_VARIABLE: _define_op("", LoopVariableAttributes, rules.is_any_shape, Trait.MATERIALIZED),
    Op.LOOP_RESULT: _define_op("loop", LoopResultAttributes, rules.is_valid_loop_result, Trait.MATERIALIZED),
    Op.ELEMENTWISE_LOOP: _define_op("values*", ElementwiseLoopAttributes, rules.is_valid_broadcast),
    Op.ATTENTION: _define_op(
        "query key value arrays*", AttentionAttributes, rules.is_valid_attention, _ATTENTION_TEMPLATE
    ),
    Op.BATCHED_ATTENTION: _define_op(
        "query key value lengths arrays*", AttentionAttributes, rules.is_valid_batched_attention, _ATTENTION_TEMPLATE
    ),
    Op.PAGED_ATTENTION: _define_op(
        "query key value positions sequence_indices page_table arrays*",
        AttentionAttributes,
        rules.is_valid_paged_attention,
        _ATTENTION_TEMPLATE,
    ),
    Op.SELECT_KEYS: _define_op(
        "query key positions sequence_indices page_table",
        KeySelectionAttributes,
        rules.is_valid_key_selection,
        _TEMPLATE,
    ),
    Op.KV_CACHE: _define_op(
        "rows slot_mapping", KVCacheAttributes, rules.is_valid_kv_cache, Trait.STAGE | Trait.STATEFUL
    ),
    Op.ENCODER_CACHE: _define_op("", KVCacheAttributes, rules.is_any_shape, Trait.MATERIALIZED | Trait.STATEFUL),
    Op.RECURRENT_STATE: _define_op(
        "", RecurrentStateAttributes, rules.is_any_shape, Trait.MATERIALIZED | Trait.STATEFUL
    ),
    Op.RECENT: _define_op(
        "rows state state_indices", RecurrentAttributes, rules.is_valid_recent, Trait.STAGE | Trait.REINDEXING
    ),
    Op.RECURRENCE: _define_op(
        "query key value decay rate? state state_indices", RecurrentAttributes, rules.is_valid_recurrence, _TEMPLATE
    ),
    Op.SAMPLE: _define_op("logits block_maxima settings rng_states", None, rules.is_valid_sample, _TEMPLATE),
    Op.EXP: _UNARY,
    Op.LOG: _UNARY,
    Op.SQRT: _UNARY,
    Op.TANH: _UNARY,
    Op.SIN: _UNARY,
    Op.COS: _UNARY,
    Op.ERF: _UNARY,
    Op.ERFINV: _UNARY,
    Op.FLOOR: _UNARY,
    Op.CEIL: _UNARY,
    Op.ABS: _UNARY,
    Op.NEGATIVE: _UNARY,
    Op.INVERT: _UNARY,
    Op.TO_F32: _UNARY,
    Op.TO_I32: _UNARY,
    Op.TO_U32: _UNARY,
    Op.TO_BOOL: _UNARY,
    Op.ADD: _BINARY,
    Op.SUBTRACT: _BINARY,
    Op.MULTIPLY: _BINARY,
    Op.DIVIDE: _BINARY,
    Op.FLOOR_DIVIDE: _BINARY,
    Op.REMAINDER: _BINARY,
    Op.POWER: _BINARY,
    Op.ARCTAN2: _BINARY,
    Op.MAXIMUM: _BINARY,
    Op.MINIMUM: _BINARY,
    Op.BITWISE_AND: _BINARY,
    Op.BITWISE_OR: _BINARY,
    Op.BITWISE_XOR: _BINARY,
    Op.LEFT_SHIFT: _BINARY,
    Op.RIGHT_SHIFT: _BINARY,
    Op.THREEFRY: _define_op("key0 key1 counter0 counter1 word", None, rules.is_valid_elementwise, Trait.ELEMENTWISE),
    Op.LESS: _COMPARISON,
    Op.LESS_EQUAL: _COMPARISON,
    Op.GREATER: _COMPARISON,
    Op.GREATER_EQUAL: _COMPARISON,
    Op.EQUAL: _COMPARISON,
    Op.NOT_EQUAL: _COMPARISON,
    Op.WHERE: _define_op("condition x y", _OPTIONAL_CHECK, rules.is_valid_elementwise, Trait.ELEMENTWISE),
    Op.COPY: _define_op("x", LoopVariableAttributes | None, rules.is_valid_elementwise, Trait.ELEMENTWISE),
    Op.CHECK: _define_op("x condition", Check, rules.is_valid_elementwise, Trait.ELEMENTWISE),
    Op.CHECK_RANGE: _define_op("x low high", Check, rules.is_valid_elementwise, Trait.ELEMENTWISE),
}


def select_ops(trait: Trait) -> frozenset[Op]:
    return frozenset(op for op, definition in OP_DEFINITIONS.items() if trait in definition.traits)


ELEMENTWISE_OPS = select_ops(Trait.ELEMENTWISE)
COMPARISON_OPS = select_ops(Trait.COMPARISON)
VIEW_OPS = select_ops(Trait.VIEW)
REINDEXING_OPS = select_ops(Trait.REINDEXING)
MATERIALIZED_OPS = select_ops(Trait.MATERIALIZED)
UPLOADED_OPS = select_ops(Trait.UPLOADED)
STATEFUL_OPS = select_ops(Trait.STATEFUL)
STAGE_OPS = select_ops(Trait.STAGE)
TEMPLATE_OPS = select_ops(Trait.TEMPLATE)
STREAMING_OPS = select_ops(Trait.STREAMING)
ATTENTION_OPS = select_ops(Trait.ATTENTION)
CACHE_OPS = frozenset({Op.KV_CACHE, Op.ENCODER_CACHE})


def get_operands(node: Node) -> dict[str, Node]:
    return name_operands(node.op, node.args)


def name_operands(op: Op, values: Sequence[_ValueT]) -> dict[str, _ValueT]:
    """Return `values`, one per operand of a node of `op`, by operand name. An omitted optional operand has no key."""
    return dict(zip(get_operand_names(op, len(values)), values, strict=True))


def get_selection(node: Node, values: Sequence[_ValueT]) -> _ValueT | None:
    """Return the selected key positions among `values`, one per operand of the attention op `node`, if it has any."""
    has_selection = node.get_attributes(AttentionAttributes).has_selection
    return name_operands(node.op, values)["arrays[0]"] if has_selection else None


def get_last_keys(node: Node, values: Sequence[_ValueT]) -> _ValueT | None:
    """Return each token's last key position among `values`, if it may differ from the token's own position.

    Within a sequence these positions do not decrease, and the cache holds the keys up to them.
    """
    has_last_keys = node.get_attributes(AttentionAttributes).has_last_keys
    return name_operands(node.op, values)["arrays[0]"] if has_last_keys else None


def get_captured_arrays(node: Node, values: Sequence[_ValueT]) -> Sequence[_ValueT]:
    """Return the arrays that the score function reads among `values`, one per operand of the attention op `node`."""
    function = node.get_attributes(AttentionAttributes).score_function
    return values[len(values) - len(function.captured_parameters) :] if function else ()


@cache
def get_operand_names(op: Op, operand_count: int) -> tuple[str, ...]:
    """Return the name of each operand of a node of `op`. Raise ValueError if `op` does not take `operand_count`."""
    declared_names = OP_DEFINITIONS[op].operand_names
    if declared_names and declared_names[-1].endswith("*") and operand_count >= max(1, len(declared_names) - 1):
        *fixed_names, repeated_name = declared_names
        return (*fixed_names, *(f"{repeated_name[:-1]}[{index}]" for index in range(operand_count - len(fixed_names))))
    required_names = tuple(name for name in declared_names if not name.endswith("?"))
    for names in (required_names, declared_names):
        if len(names) == operand_count:
            return tuple(name.removesuffix("?") for name in names)
    raise ValueError(f"{op} takes the operands ({', '.join(declared_names)}), got {operand_count}")
