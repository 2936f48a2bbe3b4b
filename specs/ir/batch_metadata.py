"""The batch metadata of one language model step: each token's position, sequence and state location.

One graph serves prefill, decode and mixed batches. It runs over T tokens. Each has a position, a sequence index, and a
slot in the KV caches, which are addressed through a page table. All fields are packed into one input array.

Sliding-window layers may have their own, smaller pool of pages, with a second slot and page table. The page tables come
last and are stored page by page, so a step uploads only the entries that its longest sequence uses.

With recurrent state, each token also has three state indices: its offset within its sequence's chunk, the state slot
that the sequence reads, and the slot that receives the state after the token. A slot of -1 means none.

In a step with images, each token also has the slot of its row in the encoder's pages, or -1 for text, and the position
of its last key under bidirectional attention. With cross-attention, each sequence has a table of the encoder's pages,
and each token the index of the last row in them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from specs.ir import builders
from specs.ir.attributes import NameAttributes
from specs.ir.graph import Node, create_node
from specs.ir.image_spans import ImageSpan, find_image_span, get_rotary_position
from specs.ir.opcodes import Op
from specs.support.integers import ceil_div

PAGE_SIZE = 64  # tokens; small enough to share a prefix, large enough for long contiguous key reads
PREFILL_CHUNK_SIZE = 512  # tokens per prefill step


class ScheduledChunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    start_position: int
    token_count: int
    page_table: Sequence[int]
    seed: int = 0
    read_state_index: int = -1  # the slot of the recurrent state before the chunk; unused at position 0
    write_state_index: int = -1  # the slot for the state after the chunk, which no chunk of the step may read
    earlier_state_indices: Sequence[int] = ()  # if not empty, the slot for the state after each token but the last
    window_page_table: Sequence[int] = ()  # its entries before the window repeat the window's first page
    rng_offset: int = 0  # added to the last token's position, to give the sampler's counter
    image_spans: Sequence[ImageSpan] = ()  # of the whole sequence
    encoder_page_table: Sequence[int] = ()  # for cross-attention
    encoder_length: int = 0  # the rows in those pages


class MissingStateSlotsError(Exception):
    """The spec has recurrent state, and the batch has no slots for it."""


def count_kv_slots(page_count: int) -> int:
    """Return the slot count of `page_count` pages, plus one slot that receives the writes of padding tokens."""
    return page_count * PAGE_SIZE + 1


def get_slot(page_table: Sequence[int], index: int) -> int:
    return page_table[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE


@dataclass(frozen=True)
class BatchShape:
    token_count: int
    sequence_count: int
    context_length: int
    page_count: int  # in the pool that all sequences share
    state_slot_count: int = 0  # in the pool of recurrent states
    cache_format: str = "F32"  # or I8; the planner may turn F32 into F16
    window_page_count: int = 0  # in the pool of sliding-window layers; with 0 they use the pool of the other layers
    has_images: bool = False  # whether a token may belong to an image
    has_rotary_positions: bool = False  # whether they may differ from the positions, as they do after an image's grid
    encoder_length: int = 0  # the most rows that a sequence's cross-attention reads; 0 if the model has none
    encoder_page_count: int = 1  # in the pool of the encoder's outputs

    @property
    def pages_per_sequence(self) -> int:
        return ceil_div(self.context_length, PAGE_SIZE)

    @property
    def encoder_pages_per_sequence(self) -> int:
        return ceil_div(self.encoder_length, PAGE_SIZE)

    @property
    def _pool_page_counts(self) -> tuple[int, ...]:
        return (self.page_count, self.window_page_count) if self.window_page_count else (self.page_count,)

    def uses_window_pool(self, window: int | None) -> bool:
        """Return whether a layer with `window` takes its pages from the pool of sliding-window layers."""
        return bool(self.window_page_count) and window is not None and window < self.context_length

    def _get_field_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "positions": (self.token_count,),
            "slot_mapping": (self.token_count,),
            **({"window_slot_mapping": (self.token_count,)} if self.window_page_count else {}),
            "sequence_indices": (self.token_count,),
            "logit_indices": (self.sequence_count,),
            "rng_states": (self.sequence_count, 2),  # each sequence's seed and counter
            **({"state_indices": (self.token_count, 3)} if self.state_slot_count else {}),
            **self._get_image_field_shapes(),
            **(self._get_encoder_field_shapes() if self.encoder_length else {}),
            "page_tables": (self.pages_per_sequence, len(self._pool_page_counts) * self.sequence_count),
        }

    def _get_image_field_shapes(self) -> dict[str, tuple[int, ...]]:
        rotary_shape = (self.token_count, 3) if self.has_images else (self.token_count,)
        return {
            **({"rotary_positions": rotary_shape} if self.has_rotary_positions else {}),
            **({"image_slots": (self.token_count,), "last_keys": (self.token_count,)} if self.has_images else {}),
        }

    def _get_encoder_field_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "encoder_last_keys": (self.token_count,),
            "encoder_page_table": (self.sequence_count, self.encoder_pages_per_sequence),
        }

    @property
    def metadata_size(self) -> int:
        return sum(map(math.prod, self._get_field_shapes().values()))

    def create_input_node(self) -> Node:
        return create_node(Op.INPUT, (), (self.metadata_size,), "i32", NameAttributes("batch"))

    def create_field_node(self, name: str) -> Node:
        """Return a field of the metadata. `page_table` and `window_page_table` are [sequences, pages]."""
        if name in ("page_table", "window_page_table"):
            first_column = self.sequence_count * (name == "window_page_table")
            columns = range(first_column, first_column + self.sequence_count)
            table = builders.slice_axis(self.create_field_node("page_tables"), 1, columns)
            return builders.transpose(table, (1, 0))
        if name == "state_indices" and not self.state_slot_count:
            raise MissingStateSlotsError
        if name == "rotary_positions" and not self.has_rotary_positions:
            return self.create_field_node("positions")
        if name == "sequence_indices" and self.sequence_count == 1:
            return builders.full((self.token_count,), 0, "i32")
        if name in ("sequence_indices", "logit_indices") and self.token_count == self.sequence_count:
            return builders.iota(self.token_count)
        start = 0
        for field_name, shape in self._get_field_shapes().items():
            stop = start + math.prod(shape)
            if field_name == name:
                return builders.reshape(builders.strided_slice(self.create_input_node(), [range(start, stop)]), shape)
            start = stop
        raise KeyError(name)

    def pack_metadata(self, chunks: Sequence[ScheduledChunk]) -> np.ndarray:
        """Return the `batch` input for `chunks`. If token_count equals sequence_count, each chunk must be one token."""
        metadata = self.pack_metadata_prefix(chunks)
        return np.pad(metadata, (0, self.metadata_size - metadata.size))

    def pack_metadata_prefix(self, chunks: Sequence[ScheduledChunk]) -> np.ndarray:
        """Return `pack_metadata(chunks)` without the trailing page table entries, on which no result depends."""
        padding_token_count = self.token_count - sum(chunk.token_count for chunk in chunks)
        padding_sequence_count = self.sequence_count - len(chunks)
        positions, sequence_indices, logit_indices, rng_states, slot_mappings = (list[int]() for _ in range(5))
        for sequence_index, chunk in enumerate(chunks):
            positions += range(chunk.start_position, chunk.start_position + chunk.token_count)
            sequence_indices += [sequence_index] * chunk.token_count
            logit_indices.append(len(positions) - 1)
            rng_states += [chunk.seed, positions[-1] + chunk.rng_offset]
        pool_page_counts, max_page_count = self._pool_page_counts, max(len(chunk.page_table) for chunk in chunks)
        page_tables = np.zeros((max_page_count, len(pool_page_counts), self.sequence_count), np.int32)
        for pool_index, page_count in enumerate(pool_page_counts):
            tables = [chunk.window_page_table if pool_index else chunk.page_table for chunk in chunks]
            slot_mappings += [
                tables[sequence_index][position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
                for sequence_index, position in zip(sequence_indices, positions, strict=True)
            ]
            slot_mappings += [count_kv_slots(page_count) - 1] * padding_token_count
            for sequence_index, table in enumerate(tables):
                page_tables[: len(table), pool_index, sequence_index] = table
        leading_fields = [
            *positions, *[0] * padding_token_count,
            *slot_mappings,
            *sequence_indices, *[0] * padding_token_count,
            *logit_indices, *[0] * padding_sequence_count,
            *rng_states, *[0, 0] * padding_sequence_count,
        ]  # fmt: skip
        state_fields = [self._pack_state_indices(chunks).ravel()] if self.state_slot_count else []
        image_fields = [self._pack_image_fields(chunks)] if self.has_images or self.has_rotary_positions else []
        encoder_fields = self._pack_encoder_fields(chunks) if self.encoder_length else []
        return np.concatenate(
            [np.array(leading_fields, np.int32), *state_fields, *image_fields, *encoder_fields, page_tables.ravel()]
        )

    def _pack_encoder_fields(self, chunks: Sequence[ScheduledChunk]) -> list[np.ndarray]:
        last_keys = [chunk.encoder_length - 1 for chunk in chunks for _ in range(chunk.token_count)]
        page_table = np.zeros((self.sequence_count, self.encoder_pages_per_sequence), np.int32)
        for row, chunk in zip(page_table, chunks, strict=False):
            row[: len(chunk.encoder_page_table)] = chunk.encoder_page_table
        return [np.array(last_keys + [0] * (self.token_count - len(last_keys)), np.int32), page_table.ravel()]

    def _pack_image_fields(self, chunks: Sequence[ScheduledChunk]) -> np.ndarray:
        tokens = [
            (chunk.image_spans, position)
            for chunk in chunks
            for position in range(chunk.start_position, chunk.start_position + chunk.token_count)
        ]
        tokens += [((), 0)] * (self.token_count - len(tokens))
        if not self.has_images:
            return np.array([get_rotary_position(*token)[0] if token[0] else token[1] for token in tokens], np.int32)
        values = [axis for token in tokens if self.has_rotary_positions for axis in get_rotary_position(*token)]
        spans = [find_image_span(*token) for token in tokens]
        values += [
            get_slot(span.page_ids, position - span.start) if span else -1
            for span, (_, position) in zip(spans, tokens, strict=True)
        ]
        values += [span.stop - 1 if span else position for span, (_, position) in zip(spans, tokens, strict=True)]
        return np.array(values, np.int32)

    def _pack_state_indices(self, chunks: Sequence[ScheduledChunk]) -> np.ndarray:
        """Return the state indices of each token. A padding token is a separate sequence that writes no state."""
        read_indices = {chunk.read_state_index for chunk in chunks if chunk.start_position}
        assert -1 not in read_indices and read_indices.isdisjoint(chunk.write_state_index for chunk in chunks)
        rows: list[tuple[int, int, int]] = []
        for chunk in chunks:
            read_index = chunk.read_state_index if chunk.start_position else -1
            write_indices = [*(chunk.earlier_state_indices or [-1] * (chunk.token_count - 1)), chunk.write_state_index]
            rows += [(offset, read_index, write_index) for offset, write_index in enumerate(write_indices)]
        return np.array(rows + [(0, -1, -1)] * (self.token_count - len(rows)), np.int32)
