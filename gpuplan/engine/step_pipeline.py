"""Submits the steps that the scheduler chooses, ahead of the readback of their outputs."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

from executors.interface import Array, RunFuture
from gpuplan.engine import plan_policy
from gpuplan.engine.cache.sequence import SequenceState
from gpuplan.engine.model_runner import ModelRunner, StepPlan
from gpuplan.engine.output_processor import OutputProcessor
from gpuplan.engine.plans.keys import StepOutput
from gpuplan.engine.plans.selector import StepError
from gpuplan.engine.request import FailedEvent, TokenEvent
from gpuplan.engine.sampling.sampler import SamplingRow, read_logprobs
from gpuplan.engine.scheduler import Scheduler, TokenCounts
from gpuplan.engine.speculative.proposer import Drafts
from gpuplan.engine.speculative.speculator import Speculator, Verification
from specs.ir.batch_metadata import ScheduledChunk
from specs.ir.sampling import FEATURES
from specs.support.errors import UserError

# A submission gains a step after this many decode steps, so that the device never idles while a longer one is recorded.
MULTI_STEP_GROWTH_INTERVAL = 3


class CheckError(Exception):
    """A run-time check of the model failed for at least one of `sequences`."""

    def __init__(self, cause: UserError, sequences: list[SequenceState]) -> None:
        super().__init__(cause)
        self.cause = cause
        self.sequences = sequences


class InFlightStep(NamedTuple):
    """A submission whose outputs have not been read."""

    plan: StepPlan
    sequences: list[SequenceState]
    chunks: Sequence[ScheduledChunk]  # of each sequence, in the submission's first step
    drafts: Drafts  # empty unless it verifies some
    forward_run: RunFuture
    output_run: RunFuture  # the separate sampler's, or else `forward_run`
    output_rows: list[SequenceState | None]  # None for a chunk that does not end its prompt

    def wait_for_forward(self) -> dict[str, Array]:
        try:
            return self.forward_run.result()
        except UserError as error:
            raise CheckError(error, self.sequences) from error

    def list_token_rows(self) -> list[slice]:
        """Return the rows of each sequence in an array with one row per token."""
        stops = accumulate((chunk.token_count for chunk in self.chunks), initial=0)
        return list(starmap(slice, pairwise(stops)))

    def list_sampled_rows(self) -> list[slice]:
        """Return the rows of each sequence in the sampler's outputs, which concatenate the steps of a submission."""
        if self.drafts:
            return self.list_token_rows()
        return [slice(index, None, self.plan.key.batch.sequence_count) for index in range(len(self.sequences))]


class StepPipeline:
    def __init__(
        self, runner: ModelRunner, scheduler: Scheduler, speculator: Speculator, output_processor: OutputProcessor
    ) -> None:
        self.prefilled_token_count = 0  # of all prompts, recomputation included
        self._runner = runner
        self._scheduler = scheduler
        self._speculator = speculator
        self._output_processor = output_processor
        self._in_flight: deque[InFlightStep] = deque()
        self._decode_step_count = 0  # since the batch last changed

    def drop_in_flight_steps(self) -> None:
        self._in_flight.clear()

    def advance(self, priority_sequence: SequenceState | None) -> None:
        """Submit a step or read outputs. Raise CheckError if a run-time check of the model failed."""
        self._runner.plan_selector.install_background_plans()
        if self._submit_decode_steps(priority_sequence):
            self._process_outputs(max_in_flight=self._runner.sizing.max_in_flight_count - 1)
        elif any(any(step.output_rows) for step in self._in_flight):  # the scheduler needs their tokens
            self._process_outputs(max_in_flight=len(self._in_flight) - 1)
        elif token_counts := self._scheduler.schedule_step(priority_sequence):
            self._decode_step_count = 1
            token_counts = {sequence: count for sequence, count in token_counts.items() if self._run_encoder(sequence)}
            for sequence in [sequence for sequence in token_counts if sequence.is_isolated]:
                self._submit_step({sequence: token_counts.pop(sequence)})
            if token_counts:
                self._submit_step(token_counts)

    def _run_encoder(self, sequence: SequenceState) -> bool:
        """Submit the encoder for each output that `sequence` lacks. Return False if that failed the sequence."""
        try:
            for encoder_input, output in sequence.encoder_outputs.items():
                if not output.is_computed:
                    assert self._runner.encoder
                    self._runner.encoder.submit_run(encoder_input, output.page_ids)
                    output.is_computed = True
        except StepError as error:
            self._output_processor.fail_sequences([sequence], error)
            return False
        return True

    def _submit_decode_steps(self, priority_sequence: SequenceState | None) -> bool:
        """Submit more decode steps of the last batch, and return False if none can be scheduled.

        They read the previous step's tokens on the device, before the host has read them.
        """
        if not self._in_flight or not self._can_feed_next_step(last_step := self._in_flight[-1]):
            return False
        sequences = last_step.sequences
        try:
            plan = plan_policy.select_step_plan(self._runner, sequences, len(sequences))
        except StepError:
            return False
        if plan.key.batch != last_step.plan.key.batch:
            return False
        is_same_plan, max_step_count = plan.entry is last_step.plan.entry, 1
        if plan.key.output is StepOutput.PENALIZED_TOKEN and not is_same_plan:  # its first step needs every token
            return False
        if is_same_plan:
            max_step_count = min(
                self._runner.get_max_step_count(plan), 1 + self._decode_step_count // MULTI_STEP_GROWTH_INTERVAL
            )
            max_step_count = plan_policy.count_steps_with_same_plan(sequences, max_step_count)
        max_step_count = self._speculator.limit_decode_steps(sequences, plan, max_step_count)
        step_count = self._scheduler.schedule_decode_steps(sequences, max_step_count, priority_sequence)
        if not step_count:
            return False
        self._decode_step_count += step_count
        step = self._submit_forward(plan, dict.fromkeys(sequences, 1), last_step.output_run, step_count, is_same_plan)
        if step and plan.key.has_fused_sampler:
            self._in_flight.append(step)
        elif step:
            if any(sequence.sampling_state.depends_on_last_token for sequence in sequences):
                self._process_outputs(max_in_flight=0)
            self._submit_sampling(step, self._create_sampling_rows(step))
        return True

    @staticmethod
    def _can_feed_next_step(step: InFlightStep) -> bool:
        plan, sequences = step.plan, step.sequences
        if not plan.key.is_decode or plan.key.output is StepOutput.ALL_LOGITS or plan.is_slow:
            return False
        if plan.has_checks and len(sequences) < plan.key.batch.sequence_count:  # a padding row could fail a check
            return False
        return step.output_rows == sequences and not any(sequence.is_finished for sequence in sequences)

    def _submit_step(self, token_counts: TokenCounts) -> None:
        """Submit `token_counts` tokens of each sequence, in several steps if the plan is a smaller fallback."""
        has_images = any(starmap(SequenceState.has_image_tokens, token_counts.items()))
        try:
            plan = plan_policy.select_step_plan(
                self._runner, list(token_counts), sum(token_counts.values()), has_images
            )
            plan, token_counts = self._speculator.find_verified_step(token_counts) or (plan, token_counts)
        except StepError as error:
            self._bisect_step(token_counts, error)
            return
        if verification := self._speculator.propose_verification(list(token_counts), plan):
            self._run_verification(verification)
            return
        token_counts, remaining_counts = _split_token_counts(token_counts, plan)
        sequences, token_ids = list(token_counts), []
        prefill_flags = [sequence.uncomputed_token_count != 1 for sequence in sequences]
        for sequence, token_count in token_counts.items():
            start = sequence.computed_token_count
            token_ids += sequence.token_ids[start : start + token_count]
            self.prefilled_token_count += max(0, min(token_count, sequence.prompt_length - start))
        if step := self._submit_forward(plan, token_counts, token_ids):
            for sequence, cache_prefix in zip(sequences, prefill_flags, strict=True):
                self._scheduler.cache_manager.commit_computed_tokens(sequence, cache_prefix=cache_prefix)
            if plan.key.output is StepOutput.LAST_LOGITS and any(step.output_rows):
                self._submit_sampling(step, self._create_sampling_rows(step))
            else:
                self._in_flight.append(step)
            self._process_outputs(
                max_in_flight=self._runner.sizing.max_in_flight_count - 1 if self._can_defer_outputs(step) else 0
            )
        del plan, step  # under a memory limit, the next plan may need this one's memory
        if remaining_counts := {
            sequence: token_count for sequence, token_count in remaining_counts.items() if not sequence.is_finished
        }:
            self._submit_step(remaining_counts)

    def _run_verification(self, verification: Verification) -> None:
        """Compute each sequence's last token and its draft, and read the outputs, on which the next step depends."""
        plan, drafts = verification
        token_ids = [token_id for sequence, draft in drafts.items() for token_id in (sequence.token_ids[-1], *draft)]
        token_counts = {sequence: 1 + len(draft) for sequence, draft in drafts.items()}
        if step := self._submit_forward(plan, token_counts, token_ids, drafts=drafts):
            if plan.key.has_separate_sampler:
                self._submit_sampling(step, self._create_sampling_rows(step))
            else:
                self._in_flight.append(step)
            self._process_outputs(max_in_flight=0)

    def _can_defer_outputs(self, step: InFlightStep) -> bool:
        """Return whether `step` may stay in flight while the next one is submitted."""
        if not any(step.output_rows):  # under a memory limit, the next plan may need this one's memory
            return self._runner.executable_cache.memory_limit is None and step.plan.entry.plan is not None
        has_first_token = any(len(sequence.token_ids) == sequence.prompt_length for sequence in step.sequences)
        return not has_first_token and self._can_feed_next_step(step)

    def _bisect_step(self, token_counts: TokenCounts, error: StepError) -> None:
        """Retry a step that cannot be planned with half of its sequences, and then with half of its prefill chunk."""
        sequences = list(token_counts)
        if len(sequences) > 1:
            for half in _bisect_sequences(sequences):
                self._submit_step({sequence: token_counts[sequence] for sequence in half})
        elif token_count := sequences[0].align_chunk(token_counts[sequences[0]] // 2, may_grow=False):
            self._submit_step({sequences[0]: token_count})
        else:
            self._output_processor.fail_sequences(sequences, error)

    def _submit_forward(
        self,
        plan: StepPlan,
        token_counts: TokenCounts,
        tokens: list[int] | RunFuture,
        step_count: int = 1,
        has_current_settings: bool = False,
        drafts: Drafts | None = None,
    ) -> InFlightStep | None:
        """Submit `step_count` forward passes of `plan`, and return the in-flight step.

        Return None if an allocation failed. The sequences have advanced by then, so they fail without a retry.
        """
        sequences, advance_sequence = list(token_counts), self._scheduler.cache_manager.advance_sequence
        chunks_by_sequence = [
            advance_sequence(sequence, token_count, step_count, saves_every_state=bool(drafts))
            for sequence, token_count in token_counts.items()
        ]
        steps = list(zip(*chunks_by_sequence, strict=True))
        sampling_params = None if has_current_settings else [sequence.request.sampling_params for sequence in sequences]
        seen_token_bits = [sequence.sampling_state.seen_token_bits for sequence in sequences]
        try:
            run = self._runner.submit_forward(plan, steps, tokens, sampling_params, seen_token_bits)
        except UserError as error:  # some executables run their checks synchronously
            raise CheckError(error, sequences) from error
        except StepError as error:
            self._output_processor.fail_sequences(sequences, error)
            return None
        has_all_logits = plan.key.output is StepOutput.ALL_LOGITS
        output_rows = [
            sequence if has_all_logits or sequence.uncomputed_token_count <= 0 else None for sequence in sequences
        ]
        return InFlightStep(plan, sequences, steps[0], drafts or {}, run, run, output_rows)

    def _create_sampling_rows(self, step: InFlightStep) -> dict[SequenceState, list[SamplingRow]]:
        """Return the rows of each sequence that samples in `step`, and cut the drafts where their grammars do."""
        rows = {}
        for sequence in step.sequences:
            if sequence.is_finished or sequence.uncomputed_token_count > 0:
                continue
            draft = step.drafts.get(sequence, [])
            try:
                position = sequence.computed_token_count - 1 - len(draft)
                rows[sequence] = sequence.sampling_state.create_rows(position, draft)
            except Exception as error:
                self._output_processor.end_sequence(sequence, FailedEvent(error))
            else:
                del draft[len(rows[sequence]) - 1 :]
        return rows

    def _submit_sampling(self, step: InFlightStep, rows: dict[SequenceState, list[SamplingRow]]) -> None:
        """Submit the separate sampler for `rows`, on the logits of `step`.

        If planning or allocation fails, retry each half of `rows`, sorted by whether they request logprobs.
        """
        sampler_rows: dict[int, SamplingRow] = {}
        for sequence, sampled_rows in zip(step.sequences, step.list_sampled_rows(), strict=True):
            sampler_rows.update(enumerate(rows.get(sequence, ()), sampled_rows.start))
        try:
            key = step.plan.key
            run = self._runner.submit_sampling(key, list(map(sampler_rows.get, range(key.sampled_row_count))))
        except StepError as error:
            if len(rows) <= 1:
                self._output_processor.fail_sequences(list(rows), error)
                step.wait_for_forward()  # no step in flight may be left to read its checks
                return
            for half in _bisect_sequences(sorted(rows, key=lambda sequence: sequence.request.logprobs is not None)):
                self._submit_sampling(step, {sequence: rows[sequence] for sequence in half})
        else:
            output_rows = [sequence if sequence in rows else None for sequence in step.sequences]
            self._in_flight.append(step._replace(output_run=run, output_rows=output_rows))

    def _process_outputs(self, max_in_flight: int) -> None:
        """Wait for the oldest steps and report their outputs, until at most `max_in_flight` are in flight."""
        while len(self._in_flight) > max_in_flight:
            step = self._in_flight.popleft()
            if (features := step.wait_for_forward().get(FEATURES)) is not None:
                self._record_features(step, features)
            outputs = step.output_run.result()
            for sequence, chunk, rows in zip(step.output_rows, step.chunks, step.list_sampled_rows(), strict=True):
                if sequence is None or sequence.is_finished or sequence.handle.is_cancelled:
                    continue
                if step.plan.key.output is StepOutput.ALL_LOGITS:
                    self._output_processor.store_logits(sequence, chunk.start_position, outputs["logits"])
                else:
                    self._report_tokens(step, sequence, _read_tokens(outputs, rows, sequence.request.logprobs))

    def _record_features(self, step: InFlightStep, features: Array) -> None:
        for sequence, chunk, rows in zip(step.sequences, step.chunks, step.list_token_rows(), strict=True):
            self._speculator.record_features(sequence, chunk.start_position, features[rows])

    def _report_tokens(self, step: InFlightStep, sequence: SequenceState, events: list[TokenEvent]) -> None:
        start_position, was_constrained = len(sequence.token_ids) - 1, sequence.sampling_state.is_constrained
        if step.drafts:
            events = self._output_processor.verify_draft(sequence, step.drafts[sequence], events)
        self._output_processor.append_tokens(sequence, events)
        if sequence.is_finished:
            return
        if step.drafts or sequence.sampling_state.is_constrained != was_constrained:
            self._truncate_sequence(sequence)
        if step.drafts:
            self._speculator.record_verification(sequence, step.plan.key, start_position)

    def _truncate_sequence(self, sequence: SequenceState) -> None:
        """Discard what was computed or queued for `sequence` beyond its last token."""
        self._scheduler.cache_manager.truncate_sequence(sequence, len(sequence.token_ids) - 1)
        for step in self._in_flight:
            step.output_rows[:] = [None if row is sequence else row for row in step.output_rows]


def _read_tokens(outputs: dict[str, Array], rows: slice, top_logprob_count: int | None) -> list[TokenEvent]:
    if top_logprob_count is None:
        return list(map(TokenEvent, outputs["next"][rows].tolist()))
    return [read_logprobs(outputs, row, top_logprob_count) for row in range(len(outputs["next"]))[rows]]


def _split_token_counts(token_counts: TokenCounts, plan: StepPlan) -> tuple[TokenCounts, TokenCounts]:
    """Return the token counts that fit in `plan`, and those of the sequences that get no token in it."""
    fitting_counts, remaining_counts = {}, {}
    free_token_count = plan.key.batch.token_count
    for index, (sequence, token_count) in enumerate(token_counts.items()):
        if free_token_count and index < plan.key.batch.sequence_count:
            fitting_counts[sequence] = min(token_count, free_token_count)
            free_token_count -= fitting_counts[sequence]
        else:
            remaining_counts[sequence] = token_count
    return fitting_counts, remaining_counts


def _bisect_sequences(sequences: list[SequenceState]) -> tuple[list[SequenceState], list[SequenceState]]:
    middle = len(sequences) // 2
    return sequences[:middle], sequences[middle:]
