"""The sizes of an attention op, from which every variant derives its configs and costs."""

from typing import NamedTuple

from planner.fusion.nodes import count_instructions
from planner.layouts.storage import CACHE_VECTOR_WIDTH, ELEMENT_BYTES, get_storage_format
from specs.ir.batch_metadata import PAGE_SIZE
from specs.ir.graph import AttentionAttributes, Node
from specs.ir.op_definitions import get_operands, get_selection
from specs.ir.opcodes import Op

SCORE_BLOCK_SIZE = 32  # values per scale of an int8 query or key
# Scores are computed in int8 only where the largest magnitudes of a scaled query's and a key's blocks have at most this
# product. A block then adds an error with a standard deviation of about 0.5% of it.
MAX_INT8_SCORE_TERM = 16.0


class AttentionProblem(NamedTuple):
    token_count: int
    head_count: int
    kv_head_count: int
    key_size: int
    value_size: int
    shares_kv: bool  # whether the keys and the values are one operand
    has_kv_cache: bool
    sequence_count: int
    max_kv_length: int
    kv_format: str
    causal: bool
    window: int | None
    has_last_keys: bool  # whether a token may attend to later tokens of its step
    selection_size: int  # the selected keys per token, or 0 if a token attends to a range of keys
    score_instruction_count: int  # of the score function, or 0 if scores are not modified
    allows_int8_scores: bool
    expected_kv_length: float  # per query

    @property
    def key_vectors(self) -> int:
        return self.key_size // CACHE_VECTOR_WIDTH

    @property
    def value_vectors(self) -> int:
        return self.value_size // CACHE_VECTOR_WIDTH

    @property
    def loaded_vectors(self) -> int:
        """The distinct vectors of one key and its value."""
        return self.key_vectors + self.value_vectors * (not self.shares_kv)

    @property
    def heads_per_kv_head(self) -> int:
        return self.head_count // self.kv_head_count

    @property
    def tokens_per_sequence(self) -> int:
        return self.token_count // self.sequence_count

    @property
    def kv_element_bytes(self) -> float:
        return ELEMENT_BYTES[self.kv_format]

    @property
    def memory_bytes(self) -> float:
        """The bytes of the keys, the values and the queries."""
        kv_row_bytes = self.kv_head_count * self.loaded_vectors * CACHE_VECTOR_WIDTH * self.kv_element_bytes
        query_bytes = 4 * self.token_count * self.head_count * self.key_size
        return self.sequence_count * self.expected_kv_length * kv_row_bytes + query_bytes

    def get_max_key_count(self, tile_token_count: int) -> int:
        """Return the most keys that `tile_token_count` consecutive tokens attend to together."""
        later_key_count = (self.token_count if self.has_last_keys else tile_token_count) - 1
        window_key_count = (self.window or self.max_kv_length) + later_key_count
        return self.selection_size or min(self.max_kv_length, window_key_count)

    def supports_tile_tokens(self, tile_token_count: int) -> bool:
        """Return whether every tile of `tile_token_count` tokens lies within one sequence and shares its keys."""
        is_aligned = not self.has_kv_cache and self.tokens_per_sequence % tile_token_count == 0
        return tile_token_count == 1 or (not self.selection_size and (self.sequence_count == 1 or is_aligned))


def describe_problem(node: Node, kv_length: int = 0) -> AttentionProblem:
    """Return the sizes of the attention op `node`. `kv_length` is the expected count of earlier tokens in a cache."""
    (token_count, head_count, value_size), (_, k, v, *_) = node.shape, node.args
    attributes, has_kv_cache = node.get_attributes(AttentionAttributes), node.op is Op.PAGED_ATTENTION
    function, selection = attributes.score_function, get_selection(node, node.args)
    if has_kv_cache:
        sequence_count, page_count = get_operands(node)["page_table"].shape
        max_kv_length = page_count * PAGE_SIZE
    else:
        sequence_count = get_operands(node)["lengths"].size if node.op is Op.BATCHED_ATTENTION else 1
        max_kv_length = k.shape[0] // sequence_count
    causal_length = kv_length * has_kv_cache + (token_count / sequence_count + 1) / 2
    range_length = min(causal_length, attributes.window or max_kv_length) if attributes.causal else max_kv_length
    return AttentionProblem(
        token_count=token_count,
        head_count=head_count,
        kv_head_count=k.shape[1],
        key_size=k.shape[2],
        value_size=value_size,
        shares_kv=k is v,
        has_kv_cache=has_kv_cache,
        sequence_count=sequence_count,
        max_kv_length=max_kv_length,
        kv_format=get_storage_format(k) if has_kv_cache else "F32",
        causal=attributes.causal,
        window=attributes.window,
        has_last_keys=attributes.has_last_keys,
        selection_size=selection.shape[1] if selection else 0,
        score_instruction_count=1 + count_instructions(function.nodes) if function and function.modifies_scores else 0,
        allows_int8_scores=attributes.allows_int8_scores,
        expected_kv_length=selection.shape[1] if selection else min(range_length, max_kv_length),
    )
