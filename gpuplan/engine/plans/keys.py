"""Identifies the plans of a language model, and builds their graphs."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from gpuplan.engine.sampling.sampler import SamplerConfig, create_logits_state
from specs.ir.batch_metadata import BatchShape
from specs.ir.graph import Graph
from specs.ir.sampling import (
    SamplingParams,
    append_penalized_sampler,
    append_sampler,
    append_verification_sampler,
    select_last_logits,
)

BatchBinder = Callable[[BatchShape], Graph]


class StepOutput(Enum):
    TOKEN = auto()  # each sequence's next token, from the fused sampler
    PENALIZED_TOKEN = auto()  # as TOKEN, after a repetition penalty
    LAST_LOGITS = auto()  # each sequence's last logits, left on the device for the separate sampler
    ALL_LOGITS = auto()  # the logits of every token
    DRAFT_TOKENS = auto()  # as TOKEN, but after every token, to verify drafts
    DRAFT_LOGITS = auto()  # as LAST_LOGITS, but of every token


VERIFICATION_OUTPUTS = {
    StepOutput.TOKEN: StepOutput.DRAFT_TOKENS,
    StepOutput.PENALIZED_TOKEN: StepOutput.DRAFT_LOGITS,
    StepOutput.LAST_LOGITS: StepOutput.DRAFT_LOGITS,
}
FUSED_OUTPUTS = (StepOutput.TOKEN, StepOutput.PENALIZED_TOKEN)  # LAST_LOGITS and the separate sampler can replace them


def get_fused_output(sampling_params: SamplingParams) -> StepOutput:
    return StepOutput.TOKEN if sampling_params.repeat_penalty == 1 else StepOutput.PENALIZED_TOKEN


class PlanKey(NamedTuple):
    """A model plan is correct for any step that fits in `batch`, at any KV length, and is fastest near `kv_length`."""

    batch: BatchShape
    output: StepOutput
    kv_length: int

    @property
    def is_decode(self) -> bool:
        return self.batch.token_count == self.batch.sequence_count

    @property
    def is_verification(self) -> bool:
        return self.output in (StepOutput.DRAFT_TOKENS, StepOutput.DRAFT_LOGITS)

    @property
    def has_fused_sampler(self) -> bool:
        return self.output in (*FUSED_OUTPUTS, StepOutput.DRAFT_TOKENS)

    @property
    def has_separate_sampler(self) -> bool:
        return self.output in (StepOutput.LAST_LOGITS, StepOutput.DRAFT_LOGITS)

    @property
    def sampled_row_count(self) -> int:
        return self.batch.token_count if self.is_verification else self.batch.sequence_count


AnyPlanKey = PlanKey | SamplerConfig


def build_graph(key: AnyPlanKey, bind_batch: BatchBinder) -> Graph:
    if isinstance(key, SamplerConfig):
        return key.build_graph()
    graph = bind_batch(key.batch)
    if key.output is StepOutput.TOKEN:
        return append_sampler(graph, key.batch)
    if key.output is StepOutput.PENALIZED_TOKEN:
        return append_penalized_sampler(graph, key.batch)
    if key.output is StepOutput.DRAFT_TOKENS:
        return append_verification_sampler(graph, key.batch)
    if key.output is StepOutput.ALL_LOGITS:
        return replace(graph, outputs={"logits": graph.outputs["logits"]})
    if key.output is StepOutput.LAST_LOGITS:
        graph = select_last_logits(graph, key.batch)
    outputs = dict(graph.outputs)
    logits = outputs.pop("logits")
    return replace(graph, outputs=outputs, state_updates={create_logits_state(*logits.shape): logits})


def get_kv_length(key: AnyPlanKey) -> int:
    return key.kv_length if isinstance(key, PlanKey) else 0


def get_phase_name(key: AnyPlanKey) -> str:
    """Return the name of the plan's phase, for messages."""
    if isinstance(key, SamplerConfig):
        return "sampling"
    return "verification" if key.is_verification else "decoding" if key.is_decode else "prefill"
