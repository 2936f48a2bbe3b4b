"""Encodes repeated compute passes ahead of their use, on worker threads.

A command buffer can be submitted only once, and encoding a dispatch can take as long as a small kernel runs. But a
decode step repeats the previous step's commands, so its command buffer can be encoded while that step runs.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from executors.webgpu.native import CommandBuffer, CommandQueue, NativeDispatch

MIN_DISPATCH_COUNT = 32  # a shorter pass is encoded faster than a worker thread wakes up
MAX_CACHED_PASSES = 16  # per executable
WORKER_COUNT = 2  # more would not help, because about 40% of the encoding holds the GIL

_encoder_pool = ThreadPoolExecutor(WORKER_COUNT, "command encoder")


@dataclass(eq=False)
class _CachedPass:
    dispatches: Sequence[NativeDispatch]
    owner: object  # keeps the handles in `dispatches` valid
    command_buffers: deque[Future[CommandBuffer]] = field(default_factory=deque)
    prefetch_count: int = 0  # the number of command buffers to keep ready

    def encode_commands(self, queue: CommandQueue) -> CommandBuffer:
        return queue.encode_compute_pass(self.dispatches)


class PassCache:
    def __init__(self, queue: CommandQueue) -> None:
        self._queue = queue
        self._passes: dict[Hashable, _CachedPass] = {}  # least recently used first

    def record_pass(
        self, key: Hashable, list_dispatches: Callable[[], Sequence[NativeDispatch]], owner: object
    ) -> None:
        """Record `list_dispatches()`, which must be the same for equal keys, and whose handles belong to `owner`."""
        is_repeated = key in self._passes
        cached_pass = self._passes.pop(key) if is_repeated else _CachedPass(list_dispatches(), owner)
        self._passes[key] = cached_pass
        if len(self._passes) > MAX_CACHED_PASSES:
            del self._passes[next(iter(self._passes))]
        if cached_pass.command_buffers:
            command_buffer = cached_pass.command_buffers.popleft()
            if not command_buffer.done():  # one worker is too slow for this pass
                cached_pass.prefetch_count = WORKER_COUNT
            self._queue.append_command_buffer(command_buffer.result())
            return
        self._queue.record_compute_pass(cached_pass.dispatches)
        if is_repeated and len(cached_pass.dispatches) >= MIN_DISPATCH_COUNT:
            cached_pass.prefetch_count = 1

    def prefetch_last_pass(self) -> None:
        """Start encoding the last recorded pass again. Call this after `submit`, which encoding would delay."""
        if cached_pass := next(reversed(self._passes.values()), None):
            while len(cached_pass.command_buffers) < cached_pass.prefetch_count:
                cached_pass.command_buffers.append(_encoder_pool.submit(cached_pass.encode_commands, self._queue))

    def clear(self) -> None:
        self._passes.clear()
