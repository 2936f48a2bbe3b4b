"""Arrays that a language model's encoder computes once per request, and that every step reads from pages.

The encoder's graph writes such an array with a KV_CACHE node. A step's graph reads it through an ENCODER_CACHE leaf,
which has the same attributes and therefore the same buffer.
"""

from dataclasses import dataclass
from typing import ClassVar

from specs.builtins.attention import CachedValue, pad_head
from specs.ir import builders
from specs.ir.attributes import CacheKind, KVCacheAttributes, NameAttributes
from specs.ir.batch_metadata import count_kv_slots
from specs.ir.graph import Node, create_node
from specs.ir.opcodes import Op

SLOTS_INPUT = "encoder slots"  # of an encoder's graph: each row's slot. No input of a spec has a space in its name
MAX_GATHERED_ELEMENTS = 1 << 30  # the nominal size of a gather's table, since no shader may depend on a pool's size


@dataclass(frozen=True)
class EncoderCache(CachedValue):
    """The result of `encoder_cache(x)`, or the rows of an image input."""

    is_causal: ClassVar[bool] = False
    is_gathered: bool = False  # if True, `gather_rows` reads it, and not attention

    def __repr__(self) -> str:
        return "an encoder cache, which only attention(...) can read"

    @property
    def max_key_count(self) -> int:
        return self.batch_shape.encoder_length

    @property
    def _attributes(self) -> KVCacheAttributes:
        batch = self.batch_shape
        slot_count = count_kv_slots(batch.encoder_page_count)
        cache_format = "F32" if self.is_gathered else batch.cache_format
        return KVCacheAttributes(self.cache_index, slot_count, cache_format, CacheKind.ENCODER, self.is_gathered)

    def create_write_node(self) -> Node:
        rows = pad_head(builders.cast(self.rows, "f32"))
        slots = create_node(Op.INPUT, (), rows.shape[:1], "i32", NameAttributes(SLOTS_INPUT))
        return create_node(Op.KV_CACHE, (rows, slots), rows.shape, "f32", self._attributes)

    def _create_read_node(self, row_count: int) -> Node:
        return create_node(Op.ENCODER_CACHE, (), (row_count, *pad_head(self.rows).shape[1:]), "f32", self._attributes)

    def create_cache_node(self, is_windowed: bool = False) -> Node:
        return self._create_read_node(self.max_key_count)

    def create_address_nodes(self, is_windowed: bool = False) -> list[Node]:
        return list(map(self.batch_shape.create_field_node, ("positions", "sequence_indices", "encoder_page_table")))

    def create_last_keys(self, bidirectional_images: bool) -> Node | None:
        return self.batch_shape.create_field_node("encoder_last_keys")

    def gather_rows(self, slots: Node) -> Node:
        """Return the row at each of `slots`, or zeros for a slot of -1."""
        table = self._create_read_node(MAX_GATHERED_ELEMENTS // pad_head(self.rows).shape[1])
        indices = builders.elementwise(Op.MINIMUM, builders.elementwise(Op.MAXIMUM, slots, 0), table.shape[0] - 1)
        rows = builders.slice_axis(builders.gather(table, indices, 0), 1, range(self.rows.shape[1]))
        has_row = builders.elementwise(Op.GREATER_EQUAL, builders.reshape(slots, (slots.size, 1)), 0)
        return builders.elementwise(Op.WHERE, has_row, rows, 0.0)
