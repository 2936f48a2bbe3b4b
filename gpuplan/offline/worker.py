"""Converts requests to result rows, preserving their order."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import islice
from typing import NamedTuple

from gpuplan.api.model import Model
from gpuplan.engine.config import EngineConfig
from gpuplan.engine.core import EngineCore
from gpuplan.engine.request import FailedEvent, Request, RequestEvent, TokenEvent
from gpuplan.offline.requests import GENERATION_FIELD_TYPES, SAMPLING_FIELD_TYPES, RequestLine, ResultRow, parse_request
from gpuplan.tasks.prompts import EncodedPrompt
from gpuplan.text.detokenizer import IncrementalDetokenizer
from specs.checkpoints.sampling_defaults import read_sampling_defaults
from specs.ir.sampling import SamplingParams
from specs.support.errors import UserError

MAX_BUFFERED_ROWS = 4096  # limits the finished rows that wait for an earlier one
EMBEDDING_BATCH_SIZE = 512


class RequestDefaults(NamedTuple):
    """Defaults for the fields that a request omits. A sampling field of None selects the model's default."""

    max_tokens: int | None = None
    temperature: float | None = None
    seed: int = 0  # the request's ordinal is added, so that a row is reproducible across runs and workers
    raw: bool = False
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None

    def resolve_sampling(self, base: SamplingParams) -> "RequestDefaults":
        """Return these defaults with each unset sampling field taken from `base`."""
        sampling = base.override(self.temperature, self.top_k, self.top_p, self.min_p, self.repeat_penalty)
        return self._replace(**asdict(sampling))


class BatchWorker:
    def __init__(self, model: Model, defaults: RequestDefaults, max_sequence_count: int) -> None:
        self._model = model
        self._defaults = defaults.resolve_sampling(read_sampling_defaults(model.checkpoint).sampling)
        self._engine = None if model.spec.is_encoder else model.engine
        if self._engine:
            # Offline jobs are not latency-sensitive, and a fallback plan would make the rows depend on timing.
            config = EngineConfig(
                max_sequence_count, enable_prefix_caching=True, isolate_step_errors=False, require_ideal_plans=True
            )
            self._engine.configure(config)
        Request((), defaults.max_tokens)  # validate now: an invalid default would fail every row
        _ = model.tokenizer

    def process_requests(self, lines: Iterable[RequestLine]) -> Iterator[ResultRow]:
        return self._generate_rows(iter(lines), self._engine) if self._engine else self._embed_rows(iter(lines))

    def _embed_rows(self, lines: Iterator[RequestLine]) -> Iterator[ResultRow]:
        embedder = self._model.embedder
        while batch_lines := list(islice(lines, EMBEDDING_BATCH_SIZE)):
            rows: list[ResultRow] = [{"line": line.line_number} for line in batch_lines]
            token_ids = []
            for line, row in zip(batch_lines, rows, strict=True):
                try:
                    fields = parse_request(line, row, {"text": (str,), "truncate": (bool,)})
                    if "text" not in fields:
                        raise UserError("missing required field 'text'")
                    token_ids += embedder.tokenize_texts([fields["text"]], fields.get("truncate", False))
                except UserError as error:
                    row["error"] = str(error)
            valid_rows = [row for row in rows if "error" not in row]
            for row, vector in zip(valid_rows, embedder.embed_token_ids(token_ids), strict=True):
                # str() gives the shortest decimal that round-trips f32.
                row["embedding"] = [float(str(component)) for component in vector]
            yield from rows

    def _generate_rows(self, lines: Iterator[RequestLine], engine: EngineCore) -> Iterator[ResultRow]:
        pending_rows: deque[ResultRow] = deque()
        while True:
            while engine.waiting_count < engine.max_sequence_count and len(pending_rows) < MAX_BUFFERED_ROWS:
                if (line := next(lines, None)) is None:
                    break
                row: ResultRow = {"line": line.line_number}
                pending_rows.append(row)
                try:
                    self._submit_request(engine, line, row)
                except UserError as error:
                    row["error"] = str(error)
            if not pending_rows:
                return
            engine.step()
            if engine.failure:  # not caused by a row, so a later run must retry the pending rows
                raise engine.failure
            while pending_rows and ("error" in pending_rows[0] or "text" in pending_rows[0]):
                yield pending_rows.popleft()

    def _submit_request(self, engine: EngineCore, line: RequestLine, row: ResultRow) -> None:
        fields = parse_request(line, row, GENERATION_FIELD_TYPES)
        if ("prompt" in fields) == ("messages" in fields):
            raise UserError("a request must have either 'prompt' or 'messages', but not both")
        fields = {**self._defaults._asdict(), "seed": self._defaults.seed + line.ordinal, "stop": [], **fields}
        if not all(isinstance(stop_string, str) for stop_string in fields["stop"]):
            raise UserError("'stop' must be a string or a list of strings")
        tokenizer = self._model.tokenizer
        if "prompt" in fields:
            prompt = EncodedPrompt(tokenizer.encode_user_prompt(fields["prompt"], fields["raw"], engine.context_length))
        else:
            prompt = self._model.prompt_encoder.encode_messages(fields["messages"], engine.context_length)
        prompt_token_ids, encoder_inputs = prompt
        detokenizer, text_chunks = IncrementalDetokenizer(tokenizer, fields["stop"]), list[str]()

        def handle_event(event: RequestEvent) -> None:
            if isinstance(event, TokenEvent):
                text_chunks.append(detokenizer.add_token(event.id))
                if detokenizer.is_finished:
                    handle.cancel()
            elif isinstance(event, FailedEvent):
                row["error"] = str(event.error)
            else:
                finish_reason = "stop" if detokenizer.is_finished else "length"
                usage = {"prompt_tokens": len(prompt_token_ids), "completion_tokens": len(text_chunks)}
                row.update(text="".join(text_chunks) + detokenizer.flush(), finish_reason=finish_reason, **usage)

        sampling = SamplingParams(**{name: fields[name] for name in SAMPLING_FIELD_TYPES})
        handle = engine.add_request(
            Request(prompt_token_ids, fields["max_tokens"], sampling, fields["seed"], encoder_inputs=encoder_inputs),
            handle_event,
        )
