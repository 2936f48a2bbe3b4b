"""Reports a step's tokens or logits to the requests' listeners, and ends the requests."""

import numpy as np

from executors.interface import Array
from gpuplan.engine.cache.sequence import SequenceState
from gpuplan.engine.model_runner import ModelRunner
from gpuplan.engine.plans.selector import StepError
from gpuplan.engine.request import FailedEvent, FinishedEvent, FinishReason, PromptLogprobsEvent, TokenEvent
from gpuplan.engine.sampling.sampler import compute_logprobs
from gpuplan.engine.scheduler import Scheduler
from gpuplan.engine.speculative.speculator import Speculator
from gpuplan.support.token_lists import count_common_prefix
from specs.support.errors import UserError

NON_FINITE_LOGITS_MESSAGE = (
    "the model's logits are not finite numbers. If keys or values overflow the f16 or int8 cache, use "
    "--precision exact without --cache-type int8; `gpuplan check` finds the first value that is not finite"
)


class OutputProcessor:
    def __init__(self, runner: ModelRunner, scheduler: Scheduler, speculator: Speculator) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._speculator = speculator

    def store_logits(self, sequence: SequenceState, start: int, logits: Array) -> None:
        """Use the logits of a prompt's tokens from position `start`, for `logits_output` or `prompt_logprobs`."""
        logits = logits[: sequence.computed_token_count - start]
        if np.isnan(logits.max(initial=0)):
            self.end_sequence(sequence, FailedEvent(UserError(NON_FINITE_LOGITS_MESSAGE)))
        elif sequence.request.logits_output is not None:
            sequence.request.logits_output[start : sequence.computed_token_count] = logits
            if not sequence.uncomputed_token_count:
                self.finish_sequence(sequence, "length")
        elif sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs[start:] = [
                compute_logprobs(row, sequence.token_ids[index], sequence.request.logprobs or 0)
                for index, row in enumerate(logits, start + 1)
            ]
            self.check_prompt_end(sequence)

    def check_prompt_end(self, sequence: SequenceState) -> None:
        """Report the prompt's logprobs once all are computed, and then finish a request for no tokens."""
        if (logprobs := sequence.prompt_logprobs) is not None:
            if len(logprobs) < sequence.prompt_length - 1:
                return
            sequence.prompt_logprobs = None
            sequence.handle.listener(PromptLogprobsEvent(logprobs))
        if sequence.max_length == sequence.prompt_length:
            self.finish_sequence(sequence, "length")

    def verify_draft(self, sequence: SequenceState, draft: list[int], events: list[TokenEvent]) -> list[TokenEvent]:
        """Return those of `events`, sampled before and after each token of `draft`, that follow only correct tokens.

        Each is the token that a decode step would have sampled, so drafts cannot change the output.
        """
        accepted_count = count_common_prefix(draft, [event.id for event in events])
        sequence.drafted_token_count += len(draft)
        sequence.accepted_token_count += accepted_count
        return events[: accepted_count + 1]

    def append_tokens(self, sequence: SequenceState, events: list[TokenEvent]) -> None:
        """Report `events`, up to the end of `sequence` or to the token that activates its grammar.

        An error of its grammar or listener fails only that sequence.
        """
        request, handle, sampling_state = sequence.request, sequence.handle, sequence.sampling_state
        was_constrained = sampling_state.is_constrained
        finish_reason: FinishReason | None = None
        try:
            for event in events:
                token_id = event.id
                if token_id < 0:
                    raise UserError(NON_FINITE_LOGITS_MESSAGE)
                sequence.token_ids.append(token_id)
                if token_id in request.stop_token_ids:
                    finish_reason = "stop"
                else:
                    sampling_state.accept_token(token_id)
                handle.listener(event)
                if finish_reason or handle.is_cancelled or sampling_state.is_constrained != was_constrained:
                    break
        except Exception as error:
            self.end_sequence(sequence, FailedEvent(error))
            return
        except BaseException:  # the listener may have missed a token, so the sequence cannot continue
            self.end_sequence(sequence, FailedEvent(UserError("the generation was interrupted")))
            raise
        if handle.is_cancelled:
            self.finish_sequence(sequence, "cancelled")
        elif finish_reason or len(sequence.token_ids) == sequence.max_length:
            self.finish_sequence(sequence, finish_reason or "length")
        elif sequence.state_slots:
            self._scheduler.cache_manager.commit_computed_tokens(sequence, cache_prefix=False)

    def finish_sequence(self, sequence: SequenceState, reason: FinishReason) -> None:
        counts = sequence.cached_token_count or 0, sequence.drafted_token_count, sequence.accepted_token_count
        self.end_sequence(sequence, FinishedEvent(reason, *counts))

    def end_sequence(self, sequence: SequenceState, event: FinishedEvent | FailedEvent) -> None:
        sequence.is_finished = True
        del self._scheduler.sequences[sequence.handle]
        self._speculator.remove_sequence(sequence)
        sequence.handle.listener(event)
        self._scheduler.remove_sequence(sequence, cache_prefix=isinstance(event, FinishedEvent))
        self._runner.plan_selector.clear_errors()  # an allocation error may have been transient

    def fail_sequences(self, sequences: list[SequenceState], error: StepError) -> None:
        if not self._runner.config.isolate_step_errors:
            raise error.cause from None
        for sequence in sequences:
            self.end_sequence(sequence, FailedEvent(error.cause))
