"""The base of the services whose requests share the steps of an engine, which runs on its own thread."""

import asyncio
from functools import partial

from gpuplan.api.model import Model
from gpuplan.engine.config import EngineConfig
from gpuplan.engine.request import CacheFullError
from gpuplan.server.engine_thread import EngineThread
from gpuplan.server.errors import CONTEXT_LENGTH_CODE, ApiError, create_unavailable_error, describe_error, log_error
from gpuplan.server.health_check import probe_devices
from gpuplan.server.services import Service, ServingConfig
from planner.plan.errors import BufferTooLargeError, MemoryLimitError
from specs.support.errors import UserError


class EngineService(Service):
    def __init__(self, model: Model, config: ServingConfig, thread_count: int) -> None:
        super().__init__(model, config, thread_count)
        model.runner.validate_token_ids([0])  # the first call binds a graph; do it before the engine thread starts
        self.engine = model.engine
        self.engine.configure(
            EngineConfig(
                config.max_sequence_count, config.cache_tokens, config.enable_prefix_caching, config.prefix_store
            )
        )

    def start(self) -> None:
        self._engine_thread = EngineThread(self.engine, asyncio.get_running_loop())
        self._engine_thread.start()

    def stop(self) -> None:
        self._engine_thread.stop()

    async def probe_device(self) -> None:
        await asyncio.to_thread(self._engine_thread.probe_if_idle, partial(probe_devices, self.model.executable_cache))

    @property
    def failure(self) -> Exception | None:
        return self.engine.failure

    def get_load(self) -> dict[str, int]:
        engine = self.engine
        return {
            "running": engine.running_count,
            "waiting": engine.waiting_count,
            "held": engine.allocated_page_and_slot_count,
        }

    def format_metrics(self) -> str:
        engine = self.engine
        counters = {
            "preemptions_total": engine.preemption_count,
            "prefilled_tokens_total": engine.prefilled_token_count,
        }
        return self.metrics.format_text(self.get_load() | counters)

    def _convert_error(self, error: Exception) -> ApiError:
        if error is self.engine.failure:
            return create_unavailable_error(error)
        if isinstance(error, CacheFullError):
            return ApiError(400, str(error), CONTEXT_LENGTH_CODE)
        # Other user errors, such as a grammar's, may quote the request.
        if isinstance(error, BufferTooLargeError | MemoryLimitError) or not isinstance(error, UserError):
            log_error(error)
        return ApiError(500, describe_error(error))
