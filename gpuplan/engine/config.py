"""The capacity and the error handling of an engine."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from specs.support.errors import UserError

MAX_SEQUENCE_COUNT = 256
MAX_DRAFT_LENGTH = 15
# A quarter of the machine's memory, and at most 8 GB. Windows has no `sysconf`.
DEFAULT_MEMORY_BYTES = (
    min(8 * 10**9, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4) if os.name == "posix" else 4 * 10**9
)
DEFAULT_DIRECTORY_BYTES = 32 * 10**9


class PrefixStoreConfig(NamedTuple):
    memory_bytes: int = DEFAULT_MEMORY_BYTES
    directory: Path | None = None
    directory_bytes: int = DEFAULT_DIRECTORY_BYTES


@dataclass(frozen=True)
class EngineConfig:
    """The settings of an `EngineCore`. The defaults are those of the Python API."""

    max_sequence_count: int = 1  # per step
    cache_tokens: int | None = None  # capacity of the KV cache; with None it grows on demand
    enable_prefix_caching: bool = False
    prefix_store: PrefixStoreConfig | None = None  # keeps cached prefixes off the device
    snapshot_slot_count: int = 2  # extra slots of recurrent state for the prefix cache
    isolate_step_errors: bool = True  # if False, a step that cannot be planned or allocated fails the engine
    require_ideal_plans: bool = False  # if True, a step waits for its ideal plan instead of using a fallback
    fix_pinned_plans: bool = False  # if True, a reproducible request gives the same text in every process
    enable_speculation: bool = True  # if False, nothing is drafted, whatever the model was loaded with

    def __post_init__(self) -> None:
        validate_sequence_count(self.max_sequence_count)


def validate_sequence_count(sequence_count: int) -> None:
    if not 0 < sequence_count <= MAX_SEQUENCE_COUNT:
        raise UserError(f"the sequence count must be from 1 to {MAX_SEQUENCE_COUNT}, got {sequence_count}")
