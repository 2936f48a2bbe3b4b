"""The HTTP routes and the uvicorn server."""

import asyncio
import socket
import time
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from gpuplan.api.model import Model
from gpuplan.server import metrics
from gpuplan.server.access_middleware import AccessMiddleware
from gpuplan.server.address import ListenAddress
from gpuplan.server.encoder_service import EncoderService
from gpuplan.server.errors import ApiError, to_api_error
from gpuplan.server.generation_service import GenerationService
from gpuplan.server.protocols.chat_completions import ChatCompletionRequest
from gpuplan.server.protocols.completions import CompletionRequest
from gpuplan.server.protocols.generation import ProtocolRequest
from gpuplan.server.protocols.messages import MessagesRequest
from gpuplan.server.protocols.responses import ResponsesRequest
from gpuplan.server.protocols.schema import read_body
from gpuplan.server.services import Service, ServingConfig
from gpuplan.server.transcription_service import TranscriptionService
from specs.support.errors import DeviceError, UserError

SHUTDOWN_TIMEOUT_SECONDS = 3  # for clients that have stopped reading
GENERATION_ROUTES: dict[str, type[ProtocolRequest]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
}


def create_app(service: Service, explain_html: str | None) -> FastAPI:
    # FastAPI's documentation pages load external scripts, and its telemetry would export error messages.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    model_name = service.model.name
    model_card = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "gpuplan"}

    async def handle_error(request: Request, error: Exception) -> Response:
        api_error = to_api_error(error)
        service.metrics.record_rejection(api_error.status)
        return api_error.to_response(request.scope["path"])

    @app.exception_handler(HTTPException)
    async def handle_routing_error(request: Request, error: HTTPException) -> Response:
        routes = [
            f"{min(route.methods or ())} {route.path_format}" for route in app.routes if isinstance(route, APIRoute)
        ]
        return await handle_error(
            request, ApiError(error.status_code, f"{error.detail}; available routes: {', '.join(routes)}")
        )

    for error_type in (ApiError, UserError, DeviceError, Exception):
        app.add_exception_handler(error_type, handle_error)

    def add_generation_route(path: str, schema_type: type[ProtocolRequest]) -> None:
        @app.post(path)
        async def generate_response(request: Request) -> Response:
            return await service.generate_response(await read_body(request, service.max_chat_body_bytes), schema_type)

    for path, schema_type in GENERATION_ROUTES.items():
        add_generation_route(path, schema_type)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        return await service.count_tokens(await read_body(request, service.max_chat_body_bytes))

    @app.post("/tokenize")
    async def tokenize_text(request: Request) -> Response:
        return await service.tokenize_text(await read_body(request, service.max_chat_body_bytes))

    @app.post("/v1/embeddings")
    async def create_embeddings(request: Request) -> Response:
        return await service.create_embeddings(await read_body(request), request.receive)

    @app.post("/v1/rerank")
    async def rerank_documents(request: Request) -> Response:
        return await service.rerank_documents(await read_body(request), request.receive)

    @app.post("/v1/audio/transcriptions")
    async def transcribe_audio(request: Request) -> Response:
        return await service.transcribe_audio(request)

    @app.get("/metrics")
    async def get_metrics() -> Response:
        return Response(service.format_metrics(), media_type=metrics.CONTENT_TYPE)

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model_card]}

    @app.get("/v1/models/{id:path}")
    async def get_model(id: str) -> dict[str, Any]:
        if id != model_name:
            raise ApiError(
                404, f"model {id[:80]!r} not found; the served model is {model_name}", "model_not_found", "model"
            )
        return model_card

    @app.get("/health")
    async def get_health() -> dict[str, Any]:
        await service.probe_device()
        return {"status": "ok", **service.check_health()}

    @app.get("/")
    @app.get("/explain")
    async def get_explain_page() -> Response:
        if explain_html is None:
            raise ApiError(404, "the model runs on NumPy, which has no plan to explain")
        return HTMLResponse(explain_html)

    return app


def _create_service(model: Model, config: ServingConfig) -> Service:
    if model.spec.is_transcriber:
        return TranscriptionService(model, config)
    return (EncoderService if model.spec.takes_text_batches else GenerationService)(model, config)


class Server(uvicorn.Server):
    """Loads the model on construction. After `serve_forever` starts, only the service's thread uses the device."""

    def __init__(self, model: Model, address: ListenAddress, serving_config: ServingConfig) -> None:
        explain_html = model.explain().render("html") if model.executable_cache.device else None
        self.service = _create_service(model, serving_config)
        self._address = address
        config = uvicorn.Config(
            AccessMiddleware(create_app(self.service, explain_html), address),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,  # a URL may contain sensitive data
            proxy_headers=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        super().__init__(config)

    def serve_forever(self) -> None:
        self.run([self._address.socket])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Fail the open requests first; otherwise uvicorn would wait for them to complete."""
        await asyncio.to_thread(self.service.stop)
        await super().shutdown(sockets)
