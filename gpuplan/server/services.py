"""The base of the services behind the routes, and their settings."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive

from gpuplan.api.model import Model
from gpuplan.engine.config import PrefixStoreConfig
from gpuplan.server.errors import ApiError, create_unavailable_error
from gpuplan.server.metrics import Metrics
from gpuplan.server.protocols.generation import ProtocolRequest
from gpuplan.server.protocols.schema import MAX_BODY_BYTES
from gpuplan.server.transport import wait_for_disconnect


class ServingConfig(NamedTuple):
    max_sequence_count: int = 16
    max_queue_length: int = 256  # sequences that may wait while `max_sequence_count` are running
    cache_tokens: int | None = None
    enable_prefix_caching: bool = True
    output_syntax: Path | None = None  # None detects it from the chat template
    prefix_store: PrefixStoreConfig = PrefixStoreConfig()


class Service(ABC):
    """Preprocesses requests in a thread pool, and rejects requests when the queue is full."""

    def __init__(self, model: Model, config: ServingConfig, thread_count: int) -> None:
        self.model = model
        self.metrics = Metrics()
        self.max_chat_body_bytes = MAX_BODY_BYTES
        self._max_open_count = config.max_sequence_count + config.max_queue_length
        self._thread_pool = ThreadPoolExecutor(thread_count)
        self._pool_task_count = 0

    def start(self) -> None:  # noqa: B027 (an encoder has nothing to start)
        """Start the service. Called on the event loop, before any request."""

    @abstractmethod
    def stop(self) -> None:
        """Fail all open and future requests."""

    @abstractmethod
    async def probe_device(self) -> None:
        """Probe the device if it is idle, so that `check_health` detects a lost device."""

    @property
    @abstractmethod
    def failure(self) -> Exception | None:
        """The error that stopped the model."""

    @abstractmethod
    def get_load(self) -> dict[str, int]: ...

    def check_health(self) -> dict[str, int]:
        """Return the load statistics, or raise ApiError if the device has failed."""
        if self.failure:
            raise create_unavailable_error(self.failure)
        return self.get_load()

    def format_metrics(self) -> str:
        return self.metrics.format_text(self.get_load())

    async def generate_response(self, data: bytes, schema_type: type[ProtocolRequest]) -> Response:
        raise self._create_model_error("a language model")

    async def count_tokens(self, data: bytes) -> Response:
        raise self._create_model_error("a language model")

    async def tokenize_text(self, data: bytes) -> Response:
        raise self._create_model_error("a language model")

    async def create_embeddings(self, data: bytes, receive: Receive) -> Response:
        raise self._create_model_error("an encoder")

    async def rerank_documents(self, data: bytes, receive: Receive) -> Response:
        raise self._create_model_error("a cross-encoder")

    async def transcribe_audio(self, request: Request) -> Response:
        raise self._create_model_error("a speech model")

    def _create_model_error(self, required_kind: str) -> ApiError:
        spec = self.model.spec
        kinds = {
            "an encoder": spec.is_encoder,
            "a cross-encoder": spec.is_reranker,
            "a speech model": spec.is_transcriber,
        }
        kind = next((name for name, is_match in kinds.items() if is_match), "a language model")
        return ApiError(400, f"{self.model.name} is {kind}, but this endpoint requires {required_kind}", "wrong_model")

    async def _run_in_thread_pool(self, create_response: Callable[[], Response]) -> Response:
        self.check_health()
        self._check_capacity(self._pool_task_count + 1)
        self._pool_task_count += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread_pool, create_response)
        finally:
            self._pool_task_count -= 1

    async def _run_until_disconnect(
        self, create_response: Callable[[Callable[[], None]], Response], receive: Receive
    ) -> Response:
        """`create_response` takes a function that raises once the client is gone or the server stops."""
        disconnect_task = asyncio.create_task(wait_for_disconnect(receive))

        def raise_if_aborted() -> None:
            self.check_health()
            if disconnect_task.done():
                raise ApiError(400, "the client disconnected")

        def run_unless_aborted() -> Response:
            raise_if_aborted()
            return create_response(raise_if_aborted)

        try:
            return await self._run_in_thread_pool(run_unless_aborted)
        finally:
            disconnect_task.cancel()

    def _check_capacity(self, open_count: int) -> None:
        if open_count > self._max_open_count:
            message = f"the queue is full: the limit is {self._max_open_count:,} open sequences; retry later"
            raise ApiError(429, message, "queue_full")
