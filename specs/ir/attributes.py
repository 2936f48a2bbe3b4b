"""The attribute types of ops: the compile-time constants of a node, other than its shape and dtype.

They are named tuples, which hash quickly as part of a node's interning key. Tuples of different types are equal if
their fields are, so the types that one op accepts must differ in length.
op_definitions.py lists the types of each op. The types that contain nodes are in graph.py.
"""

from __future__ import annotations

from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from specs.support.errors import SourceLocation, SpecError

if TYPE_CHECKING:
    import numpy as np

PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]  # as NumPy names them


class ReductionKind(Enum):
    """The values are the names of NumPy's functions."""

    SUM = "sum"
    PRODUCT = "prod"
    MAX = "max"
    MIN = "min"
    ARGMAX = "argmax"

    def __str__(self) -> str:
        return self.value


class WeightTensor(Protocol):
    """The interface of a checkpoint's tensor that graphs depend on."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def format(self) -> str: ...
    @property
    def path(self) -> Path: ...
    @property
    def nbytes(self) -> int: ...
    def slice_axis(self, axis: int, indices: range) -> WeightTensor: ...
    def read_values(self) -> np.ndarray: ...


class NameAttributes(NamedTuple):
    name: str


class WeightAttributes(NamedTuple):
    tensor: WeightTensor
    first_row: int = 0  # nonzero in a shard of the tensor


class LiteralAttributes(NamedTuple):
    value: bool | int | float


class AxisAttributes(NamedTuple):
    axis: int


class TransposeAttributes(NamedTuple):
    permutation: tuple[int, ...]  # the operand's axis for each axis of the result


class SliceAttributes(NamedTuple):
    starts: tuple[int, ...]
    steps: tuple[int, ...]


class PadAttributes(NamedTuple):
    axis: int
    before: int  # the number of elements added at the start; the node's shape implies the number at the end
    mode: PadMode


class ReductionAttributes(NamedTuple):
    kind: ReductionKind


class ScatterAttributes(NamedTuple):
    wraps_negative_indices: bool


class CacheKind(Enum):
    """A pool of pages. A page has the same index in each buffer of its pool."""

    FULL = "full"  # the keys and values of layers that attend to the whole sequence
    WINDOW = "window"  # those of sliding-window layers
    RECURRENT = "recurrent"  # a page is a slot of recurrent state
    ENCODER = "encoder"  # what the encoder computes from a request's inputs


# The pools that hold a sequence's tokens, and so the state of a prefix.
PREFIX_CACHE_KINDS = (CacheKind.FULL, CacheKind.WINDOW, CacheKind.RECURRENT)


class KVCacheAttributes(NamedTuple):
    cache_index: int  # identifies the cache in all graphs of one model
    kv_slot_count: int
    format: str = "F32"
    kind: CacheKind = CacheKind.FULL  # the pool of its pages
    is_gathered: bool = False  # whether a gather reads it into the residual stream, which is never rounded


class KeySelectionAttributes(NamedTuple):
    block_size: int
    block_count: int  # the most blocks that a token selects


class RecurrentStateAttributes(NamedTuple):
    state_index: int  # identifies the state in all graphs of one model
    slot_count: int


class RecurrentAttributes(NamedTuple):
    has_one_token_per_sequence: bool


class LoopAttributes(NamedTuple):
    entry_scope: int
    exit_scope: int
    trip_count: int
    is_conditional: bool = False  # whether the last variable is a stop flag; see loops.py


class LoopVariableAttributes(NamedTuple):
    """The attributes of a loop variable, and of a copy that is pinned to a loop scope."""

    loop_scope: int
    variable_index: int


class LoopResultAttributes(NamedTuple):
    variable_index: int


class Check(NamedTuple):
    """A run-time check on an element-wise op; see runtime_checks.py."""

    message: str  # `{value}` stands for the failing index
    location: SourceLocation | None = None
    slot: int = 0  # in the status buffer; the first failure in graph order is the one reported

    def create_error(self, value: int) -> SpecError:
        assert self.location
        return SpecError(self.message.replace("{value}", str(value)), self.location)


class Unchecked(Enum):
    """Marks an element-wise op that wraps or saturates by design, and so gets no run-time check."""

    UNCHECKED = "unchecked"


UNCHECKED = Unchecked.UNCHECKED
