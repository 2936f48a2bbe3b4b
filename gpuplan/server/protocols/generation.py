"""What the protocols that generate text have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, Field, model_validator
from pydantic_core import from_json

from gpuplan.engine.request import MAX_TOP_LOGPROBS
from gpuplan.server.choices import ChoiceDelta, Usage
from gpuplan.server.errors import ApiError
from gpuplan.server.protocols.logprobs import LogprobFormatter
from gpuplan.server.protocols.schema import WRAP_STRING_IN_LIST, RequestSchema
from gpuplan.server.transport import JsonObject

MAX_CHOICE_COUNT = 128
MAX_LOGIT_BIAS_COUNT = 1024
MAX_STOP_COUNT, MAX_STOP_LENGTH = 16, 256

Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenLimit = Annotated[int | None, Field(ge=-1), AfterValidator(lambda limit: None if limit == -1 else limit)]
TopLogprobsCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOP_COUNT), WRAP_STRING_IN_LIST
]


class ResponseContext(NamedTuple):
    model_name: str
    prompt_token_ids: Sequence[Sequence[int]]
    logprob_formatter: LogprobFormatter


class ResponseWriter(ABC):
    """Formats one response: either whole, or as the text of its server-sent events."""

    @abstractmethod
    def format_response(self, choices: Sequence[ChoiceDelta], usage: Usage) -> JsonObject: ...

    @abstractmethod
    def start_stream(self) -> str: ...

    @abstractmethod
    def format_delta(self, choice_index: int, delta: ChoiceDelta) -> str: ...

    @abstractmethod
    def end_stream(self, usage: Usage) -> str: ...

    @abstractmethod
    def fail_stream(self, error: ApiError) -> str: ...


class ProtocolRequest(RequestSchema):
    """The fields that every protocol accepts. A sampling field of None selects the model's default."""

    model: str = ""
    stream: bool = False
    temperature: float | None = None
    top_k: Annotated[int, AfterValidator(lambda count: 0 if count == -1 else count)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None  # llama.cpp's name
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=MAX_LOGIT_BIAS_COUNT
    )
    ignore_eos: bool = False

    @model_validator(mode="after")
    def _merge_repetition_penalties(self) -> "ProtocolRequest":
        if self.repetition_penalty is None:
            self.repetition_penalty = self.repeat_penalty
        elif self.repeat_penalty not in (None, self.repetition_penalty):
            raise ValueError("repetition_penalty and repeat_penalty differ; send only one of them")
        return self

    def dump_common_fields(self) -> JsonObject:
        return self.model_dump(include=set(ProtocolRequest.model_fields))

    @abstractmethod
    def to_generation_request(self) -> "GenerationRequest":
        """Return the equivalent completion or chat completion."""

    @abstractmethod
    def create_writer(self, context: ResponseContext) -> ResponseWriter: ...


class StreamOptions(RequestSchema):
    include_usage: bool = False


class JsonSchema(RequestSchema):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True


class ResponseFormat(RequestSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("type 'json_schema' and field 'json_schema' must be used together")
        return self


class GenerationRequest(ProtocolRequest):
    """The fields that completions and chat completions share."""

    no_op_values: ClassVar = {"best_of": 1, "suffix": "", "modalities": ["text"]}
    max_tokens: TokenLimit = None
    n: int = Field(1, ge=1, le=MAX_CHOICE_COUNT)
    stop: StopStrings = Field([])
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def to_generation_request(self) -> "GenerationRequest":
        return self


def parse_arguments(text: str) -> JsonObject:
    """Return the arguments in `text`, which a token limit may have truncated. Other text becomes one argument."""
    try:
        arguments = from_json(text.strip() or "{}", allow_inf_nan=False, allow_partial="trailing-strings")
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"input": text}


def format_speculation_usage(usage: Usage) -> JsonObject:
    return {
        "accepted_prediction_tokens": usage.accepted_token_count,
        "rejected_prediction_tokens": usage.drafted_token_count - usage.accepted_token_count,
    }
