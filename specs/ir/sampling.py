"""Appends token sampling to a language model's graph."""

import math
from dataclasses import dataclass, replace

from specs.ir import builders
from specs.ir.attributes import NameAttributes, ReductionKind
from specs.ir.batch_metadata import BatchShape
from specs.ir.graph import DebugInfo, DType, DynamicRows, Graph, Node, create_node, sort_topologically
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import get_check
from specs.support.errors import UserError
from specs.support.integers import ceil_div

# The value per token that a model passes to its draft head, and the one that the head passes to its own next step.
FEATURES, NEXT_FEATURES = "features", "next_features"
LOGIT_BLOCK_SIZE = 32  # the sampler reads each block's maximum first, so it can skip most of the vocabulary
BITMASK_WORD_BITS = 32  # in a bitmask of tokens, token `id` is bit `id % 32` of word `id // 32`


@dataclass(frozen=True)
class SamplingParams:
    """Sampling parameters, applied in field order after the penalty. The defaults are llama.cpp's."""

    temperature: float = 0.8  # 0 takes the most likely token
    top_k: int = 40  # 0 keeps all
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1  # divides the positive logit of each earlier token, and multiplies a negative one

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < 1e30:
            raise UserError(f"temperature must be 0 or more, got {self.temperature}")
        if self.top_k < 0:
            raise UserError(f"top-k must be 0 (no limit) or more, not {self.top_k}")
        for name, value in (("top-p", self.top_p), ("min-p", self.min_p)):
            if not 0 <= value <= 1:
                raise UserError(f"{name} must be from 0 to 1, not {value}")
        if not 1e-3 <= self.repeat_penalty <= 1e3:
            raise UserError(f"the repetition penalty must be from 0.001 to 1,000, got {self.repeat_penalty}")

    def override(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repeat_penalty: float | None = None,
    ) -> "SamplingParams":
        """Return a copy in which each argument that is not None replaces its field."""
        return SamplingParams(
            self.temperature if temperature is None else temperature,
            self.top_k if top_k is None else top_k,
            self.top_p if top_p is None else top_p,
            self.min_p if min_p is None else min_p,
            self.repeat_penalty if repeat_penalty is None else repeat_penalty,
        )

    def to_settings_row(self) -> list[float]:
        """Return these parameters as one row of the `settings` input. The penalty has an input of its own."""
        if self.temperature < 1e-6:
            return [0, 1, 1, 0]
        return [self.temperature, min(self.top_k, 2**24), self.top_p, self.min_p]


def select_last_logits(graph: Graph, batch: BatchShape) -> Graph:
    """Return `graph` with each output but FEATURES reduced to the row of each sequence's last token."""
    if batch.token_count == batch.sequence_count:
        return graph
    logit_indices, row_names = batch.create_field_node("logit_indices"), frozenset({FEATURES} & graph.outputs.keys())
    outputs, debug_info = dict(graph.outputs), dict(graph.debug_info)
    for name, node in graph.outputs.items():
        if name not in row_names:
            outputs[name] = builders.gather(node, logit_indices, 0)
            debug_info[outputs[name]] = debug_info[node]
    # A skipped padding token leaves arbitrary values, which could fail a run-time check.
    has_checks = any(map(get_check, graph.list_nodes()))
    dynamic_rows = None if has_checks else DynamicRows(batch.token_count, outputs=row_names, row_indices=logit_indices)
    return replace(graph, outputs=outputs, debug_info=debug_info, dynamic_rows=dynamic_rows)


def compute_block_maxima(logits: Node) -> Node:
    return builders.reduce(ReductionKind.MAX, builders.split_into_blocks(logits, LOGIT_BLOCK_SIZE, -math.inf))


def create_sample_node(logits: Node, settings: Node, rng_states: Node) -> Node:
    return create_node(Op.SAMPLE, (logits, compute_block_maxima(logits), settings, rng_states), logits.shape[:1], "i32")


def create_input_node(name: str, dtype: DType, *shape: int) -> Node:
    return create_node(Op.INPUT, (), shape, dtype, NameAttributes(name))


def unpack_bitmasks(bitmasks: Node, vocab_size: int) -> Node:
    """Return the bit of each token, as [rows, vocab_size], from the words `bitmasks`."""
    row_count, word_count = bitmasks.shape
    words = builders.reshape(bitmasks, (row_count, word_count, 1))
    shifted_words = builders.elementwise(Op.RIGHT_SHIFT, words, builders.iota(BITMASK_WORD_BITS))
    bits = builders.elementwise(Op.BITWISE_AND, shifted_words, 1)
    return builders.slice_axis(builders.reshape(bits, (row_count, bits.size // row_count)), 1, range(vocab_size))


def create_penalty_inputs(row_count: int, vocab_size: int) -> tuple[Node, Node]:
    """Return the inputs with each row's repetition penalty, and with the bitmask of the tokens that it applies to."""
    return (
        create_input_node("repetition_penalties", "f32", row_count, 1),
        create_input_node("seen_bitmasks", "i32", row_count, ceil_div(vocab_size, BITMASK_WORD_BITS)),
    )


def apply_repetition_penalty(logits: Node, penalties: Node, seen_bitmasks: Node) -> Node:
    penalized_logits = builders.elementwise(
        Op.WHERE,
        builders.elementwise(Op.LESS, logits, 0),
        builders.elementwise(Op.MULTIPLY, logits, penalties),
        builders.elementwise(Op.DIVIDE, logits, penalties),
    )
    return builders.elementwise(Op.WHERE, unpack_bitmasks(seen_bitmasks, logits.shape[1]), penalized_logits, logits)


def append_sampler(graph: Graph, batch: BatchShape) -> Graph:
    """Return `graph` with a `settings` input, and with each sequence's sampled token as `next` in place of `logits`."""
    settings = _create_settings_input(batch)
    return _replace_logits(select_last_logits(graph, batch), settings, settings, batch.create_field_node("rng_states"))


def append_penalized_sampler(graph: Graph, batch: BatchShape) -> Graph:
    """As `append_sampler`, after a repetition penalty.

    A decode step adds its sampled tokens to a state with the bitmasks, so that the next step needs none from the host.
    It reads the input `seen_bitmasks` instead of that state in each row whose position equals `seen_positions`.
    """
    graph = select_last_logits(graph, batch)
    logits, is_decode = graph.outputs["logits"], batch.token_count == batch.sequence_count
    penalties, bitmasks = inputs = create_penalty_inputs(*logits.shape)
    seen_positions = create_input_node("seen_positions", "i32", batch.sequence_count, 1)
    state = create_node(Op.STATE, (), bitmasks.shape, "i32", NameAttributes(f"seen tokens of {batch.sequence_count}"))
    if is_decode:
        positions = builders.reshape(batch.create_field_node("positions"), seen_positions.shape)
        bitmasks = builders.elementwise(
            Op.WHERE, builders.elementwise(Op.EQUAL, positions, seen_positions), bitmasks, state
        )
    penalized_logits = apply_repetition_penalty(logits, penalties, bitmasks)
    debug_info = DebugInfo("penalty", graph.debug_info[logits].location)
    new_nodes = sort_topologically([penalized_logits], graph.debug_info.__contains__)
    graph = replace(
        graph,
        inputs={**graph.inputs, **{node.name: node for node in (*inputs, seen_positions)}},
        outputs={**graph.outputs, "logits": penalized_logits},
        debug_info={**dict.fromkeys(new_nodes, debug_info), **graph.debug_info},
    )
    settings = _create_settings_input(batch)
    graph = _replace_logits(graph, settings, settings, batch.create_field_node("rng_states"))
    if not is_decode:
        return graph
    next_bitmasks = _set_token_bits(bitmasks, graph.outputs["next"])
    return replace(
        graph, state_updates={state: next_bitmasks}, debug_info={**graph.debug_info, next_bitmasks: debug_info}
    )


def _set_token_bits(bitmasks: Node, token_ids: Node) -> Node:
    """Return `bitmasks` with the bit of one of `token_ids` set in each row. A negative id sets none."""
    row_count, word_count = bitmasks.shape
    token_ids = builders.reshape(token_ids, (row_count, 1))
    word_indices = builders.elementwise(Op.FLOOR_DIVIDE, token_ids, BITMASK_WORD_BITS)
    bits = builders.elementwise(Op.LEFT_SHIFT, 1, builders.elementwise(Op.REMAINDER, token_ids, BITMASK_WORD_BITS))
    is_token_word = builders.elementwise(Op.EQUAL, builders.iota(word_count), word_indices)
    return builders.elementwise(Op.BITWISE_OR, bitmasks, builders.elementwise(Op.WHERE, is_token_word, bits, 0))


def append_verification_sampler(graph: Graph, batch: BatchShape) -> Graph:
    """As `append_sampler`, but `next` has the token that a decode step would sample after each token."""
    settings, sequence_indices = _create_settings_input(batch), batch.create_field_node("sequence_indices")
    sequence_states = builders.gather(batch.create_field_node("rng_states"), sequence_indices, 0)
    positions = builders.reshape(batch.create_field_node("positions"), (batch.token_count, 1))
    rng_states = builders.elementwise(Op.WHERE, builders.iota(2), positions, sequence_states)
    return _replace_logits(graph, settings, builders.gather(settings, sequence_indices, 0), rng_states)


def _create_settings_input(batch: BatchShape) -> Node:
    return create_input_node("settings", "f32", batch.sequence_count, 4)


def _replace_logits(graph: Graph, settings_input: Node, settings: Node, rng_states: Node) -> Graph:
    outputs, debug_info = dict(graph.outputs), dict(graph.debug_info)
    logits = outputs.pop("logits")
    location, next_tokens = debug_info[logits].location, create_sample_node(logits, settings, rng_states)
    debug_info |= dict.fromkeys(
        sort_topologically([compute_block_maxima(logits)], debug_info.__contains__), DebugInfo("maxima", location)
    )
    debug_info[next_tokens] = DebugInfo("sample", location)
    inputs = {**graph.inputs, "settings": settings_input}
    return replace(graph, inputs=inputs, outputs={"next": next_tokens, **outputs}, debug_info=debug_info)
