"""The interfaces of both executors: an executable whose runs can be queued, and the storage of its paged state."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from specs.ir.attributes import CacheKind

Array = np.ndarray[Any, np.dtype[Any]]


class RunFuture(Protocol):
    def result(self) -> dict[str, Array]:
        """Wait for the run, and return its outputs."""


class ExecutableProtocol(Protocol):
    def submit(self, inputs: Mapping[str, Array], feed: Mapping[str, tuple[Any, str]] | None = None) -> RunFuture:
        """Queue a run. An input that `inputs` omits keeps its previous value.

        `feed` maps input names to (future, output name), and copies those outputs without waiting. Each future must be
        the latest run of its executable.
        """


class PageReadback(Protocol):
    @property
    def is_ready(self) -> bool:
        """Whether `map_pages` would not wait."""

    def map_pages(self) -> AbstractContextManager[list[list[Array]]]:
        """Wait for the copy, and yield the parts of each page. Any thread may read them, within the `with` block."""


class PageStorage(Protocol):
    """The buffers of a language model's page pools. A page is a byte array, with one part per buffer of its pool."""

    def get_part_sizes(self, kind: CacheKind) -> list[int]:
        """Return the bytes per page of each buffer. The list is empty until an executable of the model exists."""

    def grow_pool(self, kind: CacheKind, page_count: int) -> None:
        """Extend the buffers to `page_count` pages. Their contents and the existing executables stay valid."""

    def start_readback(self, kind: CacheKind, page_ids: Sequence[int]) -> PageReadback:
        """Queue a copy of the pages to host memory."""

    def write_pages(self, kind: CacheKind, page_ids: Sequence[int], pages: Sequence[Array]) -> None: ...
