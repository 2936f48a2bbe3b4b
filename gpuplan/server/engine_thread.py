"""Runs the engine on a background thread, and notifies the event loop of its output."""

import asyncio
import threading
from collections.abc import Callable, Iterable

from gpuplan.engine.core import EngineCore
from gpuplan.server.errors import log_error
from specs.support.errors import DeviceError


class EngineThread(threading.Thread):
    """Wakes the event loop once per submission, since waking it per token would cause a GIL handoff per token."""

    def __init__(self, engine: EngineCore, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(name="engine", daemon=True)
        self._engine = engine
        self._loop = loop
        self._events_to_set: set[asyncio.Event] = set()
        self._is_stopping = False
        engine.on_step_end = self._wake_event_loop

    def run(self) -> None:
        self._engine.run_loop()
        if self._engine.failure and not self._is_stopping:
            log_error(self._engine.failure)

    def stop(self) -> None:
        """Fail the open requests and join the thread."""
        self._is_stopping = True
        self._engine.close()
        self.join()

    def notify_after_step(self, event: asyncio.Event) -> None:
        """Set `event` on the event loop after the current step. Call this from a request's listener."""
        self._events_to_set.add(event)

    def probe_if_idle(self, probe: Callable[[], None]) -> None:
        """Call `probe` if no request is active, and treat its DeviceError as a step failure. Thread-safe."""
        engine = self._engine
        if not (engine.running_count or engine.waiting_count or engine.failure):
            try:
                probe()
            except DeviceError as error:
                engine.close(error)

    def _wake_event_loop(self) -> None:
        if self._events_to_set:
            events, self._events_to_set = self._events_to_set, set()
            self._loop.call_soon_threadsafe(_set_events, events)


def _set_events(events: Iterable[asyncio.Event]) -> None:
    for event in events:
        event.set()
