"""The service of an encoder or a cross-encoder: it runs one request at a time."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Receive

from gpuplan.api.model import Model
from gpuplan.engine.core import SHUTDOWN_MESSAGE
from gpuplan.server.errors import ApiError, log_error
from gpuplan.server.health_check import probe_devices
from gpuplan.server.protocols.retrieval import EmbeddingRequest, RerankRequest
from gpuplan.server.protocols.schema import parse_body
from gpuplan.server.services import Service, ServingConfig
from gpuplan.server.transport import JsonObject, create_json_response
from gpuplan.tasks.text_batches import ReportProgress
from specs.support.errors import DeviceError, OutOfMemoryError


class BatchResult(NamedTuple):
    fields: JsonObject
    token_count: int


class EncoderService(Service):
    def __init__(self, model: Model, config: ServingConfig) -> None:
        super().__init__(model, config, thread_count=1)  # only this thread uses the device
        self._failure: DeviceError | None = None
        first_output = model.embed(["a"]) if model.spec.is_encoder else model.rerank("a", ["a"])  # loads the weights
        self._embedding_size = first_output.shape[-1]

    def stop(self) -> None:
        self._failure = self._failure or DeviceError(SHUTDOWN_MESSAGE)

    async def probe_device(self) -> None:
        if not (self._pool_task_count or self._failure):
            with self._record_device_errors():
                await asyncio.wrap_future(self._thread_pool.submit(probe_devices, self.model.executable_cache))

    @contextmanager
    def _record_device_errors(self) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            if not isinstance(error, OutOfMemoryError):
                self._failure = error
            log_error(error)
            raise

    @property
    def failure(self) -> Exception | None:
        return self._failure

    def get_load(self) -> dict[str, int]:
        return {"running": min(self._pool_task_count, 1), "waiting": max(self._pool_task_count - 1, 0)}

    async def create_embeddings(self, data: bytes, receive: Receive) -> Response:
        if not self.model.spec.is_encoder:
            return await super().create_embeddings(data, receive)
        return await self._run_batch(partial(self._embed_inputs, data), receive)

    async def rerank_documents(self, data: bytes, receive: Receive) -> Response:
        if not self.model.spec.is_reranker:
            return await super().rerank_documents(data, receive)
        return await self._run_batch(partial(self._score_documents, data), receive)

    async def _run_batch(self, compute_result: Callable[[ReportProgress], BatchResult], receive: Receive) -> Response:
        loop = asyncio.get_running_loop()

        def create_response(raise_if_aborted: Callable[[], None]) -> Response:
            with self._record_device_errors():
                fields, token_count = compute_result(lambda _: raise_if_aborted())
            loop.call_soon_threadsafe(self.metrics.record_input_tokens, token_count)
            usage = {"prompt_tokens": token_count, "total_tokens": token_count}
            return create_json_response({"object": "list", **fields, "model": self.model.name, "usage": usage})

        return await self._run_until_disconnect(create_response, receive)

    def _embed_inputs(self, data: bytes, report_progress: ReportProgress) -> BatchResult:
        body, embedder = parse_body(data, EmbeddingRequest), self.model.embedder
        if body.dimensions not in (None, self._embedding_size):
            message = f"dimensions must be {self._embedding_size}, got {body.dimensions}"
            raise ApiError(400, message, "invalid_value", "dimensions")
        token_ids = embedder.tokenize_texts(body.input, body.truncate)
        vectors = embedder.embed_token_ids(token_ids, report_progress)
        return BatchResult(body.format_response(vectors), sum(map(len, token_ids)))

    def _score_documents(self, data: bytes, report_progress: ReportProgress) -> BatchResult:
        body, reranker = parse_body(data, RerankRequest), self.model.reranker
        pairs = reranker.tokenize_pairs(body.query, body.documents, body.truncate)
        scores = reranker.score_pairs(pairs, report_progress)
        return BatchResult(body.format_response(scores), sum(len(pair.token_ids) for pair in pairs))
