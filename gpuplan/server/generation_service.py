"""The service of a language model: it passes requests to the engine's thread."""

import asyncio
import secrets
import threading
import time
from functools import partial

from starlette.responses import Response

from gpuplan.api.model import Model
from gpuplan.engine.plan_policy import should_precompile_image_plans
from gpuplan.engine.request import Request
from gpuplan.server.choices import ChoiceCollector
from gpuplan.server.engine_service import EngineService
from gpuplan.server.errors import ApiError
from gpuplan.server.generation_response import GenerationResponse, SubmittedRequest
from gpuplan.server.preprocessing import PreprocessedRequest, RequestPreprocessor
from gpuplan.server.protocols.generation import GenerationRequest, ProtocolRequest, ResponseContext
from gpuplan.server.protocols.logprobs import LogprobFormatter
from gpuplan.server.protocols.messages import MessagesRequest
from gpuplan.server.protocols.schema import MAX_IMAGE_BODY_BYTES, parse_body
from gpuplan.server.protocols.tokenization import TokenizeRequest
from gpuplan.server.services import ServingConfig
from gpuplan.server.transport import create_json_response
from gpuplan.text.chat_format import ChatFormat
from gpuplan.text.detokenizer import IncrementalDetokenizer

PREPROCESSING_THREAD_COUNT = 2


class GenerationService(EngineService):
    def __init__(self, model: Model, config: ServingConfig) -> None:
        super().__init__(model, config, PREPROCESSING_THREAD_COUNT)
        self._submit_lock = threading.Lock()
        self._chat_format = ChatFormat(model.tokenizer, config.output_syntax)
        self._logprob_formatter = LogprobFormatter(model.tokenizer)
        self._default_sampling = model.default_sampling
        self._preprocessor = RequestPreprocessor(self._chat_format, model.prompt_encoder, self.engine.context_length)
        if model.runner.reads_images:
            self.max_chat_body_bytes = MAX_IMAGE_BODY_BYTES
        self.engine.warm_up(self._default_sampling, for_server=True)
        if should_precompile_image_plans(model.runner):
            model.prompt_encoder.precompile_tower()

    async def generate_response(self, data: bytes, schema_type: type[ProtocolRequest]) -> Response:
        record_metrics = partial(self.metrics.record_generation, time.monotonic())

        def create_response() -> Response:
            protocol_request = parse_body(data, schema_type)
            body = protocol_request.to_generation_request()
            preprocessed = self._preprocessor.preprocess_request(body)
            context = ResponseContext(self.model.name, preprocessed.prompt_token_ids, self._logprob_formatter)
            writer = protocol_request.create_writer(context)
            return GenerationResponse(
                self._submit_request(body, preprocessed), writer, self._convert_error, record_metrics
            )

        return await self._run_in_thread_pool(create_response)

    async def count_tokens(self, data: bytes) -> Response:
        def create_response() -> Response:
            body = parse_body(data, MessagesRequest).to_generation_request()
            return create_json_response({"input_tokens": self._preprocessor.count_prompt_tokens(body)})

        return await self._run_in_thread_pool(create_response)

    async def tokenize_text(self, data: bytes) -> Response:
        def create_response() -> Response:
            token_ids = self._preprocessor.tokenize_text(parse_body(data, TokenizeRequest))
            return create_json_response(
                {"tokens": token_ids, "count": len(token_ids), "max_model_len": self.engine.context_length}
            )

        return await self._run_in_thread_pool(create_response)

    def _submit_request(self, body: GenerationRequest, preprocessed: PreprocessedRequest) -> SubmittedRequest:
        engine, output_ready = self.engine, asyncio.Event()
        requests = self._create_engine_requests(body, preprocessed)
        if len(requests) > self._max_open_count:
            message = f"{len(requests)} choices exceed the limit of {self._max_open_count} open sequences; reduce n"
            raise ApiError(400, message, param="n")
        notify = partial(self._engine_thread.notify_after_step, output_ready)
        choices: list[ChoiceCollector] = []
        with self._submit_lock:
            self._check_capacity(engine.running_count + engine.waiting_count + len(requests))
            try:
                for request in requests:
                    detokenizer = IncrementalDetokenizer(
                        self.model.tokenizer, body.stop, self._chat_format.get_token_bytes, body.ignore_eos
                    )
                    parser = preprocessed.create_parser() if preprocessed.create_parser else None
                    choice = ChoiceCollector(detokenizer, parser, notify, body.stream)
                    choice.attach_handle(engine.add_request(request, choice.handle_event))
                    choices.append(choice)
            except Exception:
                for choice in choices:
                    choice.handle.cancel()
                raise
        return SubmittedRequest(preprocessed.prompt_token_ids, choices, output_ready, body.stream)

    def _create_engine_requests(self, body: GenerationRequest, preprocessed: PreprocessedRequest) -> list[Request]:
        seed = secrets.randbits(31) if body.seed is None else body.seed
        sampling = self._default_sampling.override(
            body.temperature, body.top_k, body.top_p, body.min_p, body.repetition_penalty
        )
        return [
            Request(
                prompt,
                body.max_tokens,
                sampling,
                seed + choice_index,
                stop_token_ids=() if body.ignore_eos else self.model.tokenizer.stop_token_ids,
                presence_penalty=body.presence_penalty,
                frequency_penalty=body.frequency_penalty,
                logit_bias=body.logit_bias,
                grammar=preprocessed.grammar and preprocessed.grammar.copy(),
                logprobs=preprocessed.logprobs,
                prompt_logprobs=preprocessed.prompt_logprobs,
                encoder_inputs=preprocessed.encoder_inputs,
            )
            for prompt in preprocessed.prompt_token_ids
            for choice_index in range(body.n)
        ]
