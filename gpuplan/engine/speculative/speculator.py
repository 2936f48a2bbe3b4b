"""Chooses each step's drafts: the proposer and the lengths, zero included, with the most expected tokens per second.

Decode steps are queued before their tokens are read, but a draft needs those tokens. So each decision against drafting
commits a batch to some more decode steps, and verification starts after the last of them. For a batch-invariant
sequence all decisions depend only on its tokens, and not on how many of its steps are in flight.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from executors.interface import Array
from gpuplan.engine.cache.sequence import SequenceState
from gpuplan.engine.cache.sizing import MAX_IN_FLIGHT_SUBMISSIONS
from gpuplan.engine.model_runner import ModelRunner, StepPlan
from gpuplan.engine.plans.keys import VERIFICATION_OUTPUTS, PlanKey
from gpuplan.engine.plans.selector import StepError
from gpuplan.engine.scheduler import Scheduler, TokenCounts
from gpuplan.engine.speculative.draft_model import DraftModelProposer
from gpuplan.engine.speculative.proposer import HOST_ROUND_TRIP_US, Drafts, Proposer
from gpuplan.engine.speculative.suffix_matching import SuffixProposer
from gpuplan.engine.speculative.verification_plans import DecodeCost, VerificationCost, VerificationPlans
from specs.support.integers import ceil_div

MIN_SPEEDUP = 1.08  # a smaller gain is within the error of the cost model
# The committed steps cover the submissions in flight, and one more between two decisions.
COMMITTED_SUBMISSIONS = MAX_IN_FLIGHT_SUBMISSIONS + 1


class Verification(NamedTuple):
    plan: StepPlan
    drafts: Drafts  # of every sequence of the step, some of them empty


class _DraftChoice(NamedTuple):
    rate: float  # expected tokens per sequence, in the time of one decode step
    cost: VerificationCost
    proposer: Proposer
    draft_tokens: list[tuple[float, int]]  # the acceptance and the sequence index of each drafted token


class _DecodePlan(NamedTuple):
    start_length: int  # of the sequence at the plan's first step
    cost: DecodeCost
    max_committed_count: int


@dataclass
class _DraftSchedule:
    """The decisions for the batches that start with one sequence. Lengths count that sequence's tokens."""

    decision_length: int  # of the next decision
    verified_length: int  # after the last verification
    committed_length: int = 0  # tokens up to this length come from decode steps
    choice: _DraftChoice | None = None  # of the last decision
    decode_plans: deque[_DecodePlan] = field(default_factory=deque)  # the last decision's, and those queued since
    verified_chunks: dict[int, tuple[PlanKey, int]] = field(default_factory=dict)  # plan and token count, by position


class Speculator:
    def __init__(self, runner: ModelRunner, scheduler: Scheduler, draft_runner: ModelRunner | None) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._draft_model = DraftModelProposer(runner, draft_runner) if draft_runner else None
        self._proposers: list[Proposer] = [SuffixProposer(), *filter(None, [self._draft_model])]
        self._schedules: dict[SequenceState, _DraftSchedule] = {}
        self._plans = VerificationPlans(runner)

    def precompile_plans(self, prompt_length: int) -> None:
        if self._draft_model:
            self._draft_model.precompile_plans(prompt_length)

    def record_features(self, sequence: SequenceState, start_position: int, rows: Array) -> None:
        if self._draft_model and self._runner.sizing.can_speculate and not sequence.is_finished:
            self._draft_model.record_features(sequence, start_position, rows)

    def limit_decode_steps(self, sequences: list[SequenceState], plan: StepPlan, step_count: int) -> int:
        """Return how many of `step_count` further decode steps of `plan` may be queued."""
        if not self._can_speculate(sequences, plan):
            return step_count
        schedule = self._update_schedule(sequences, plan)
        return min(step_count, schedule.committed_length - 1 - sequences[0].computed_token_count)

    def propose_verification(self, sequences: list[SequenceState], plan: StepPlan) -> Verification | None:
        """Return a step to run instead of `plan`, if that would decode `sequences` and drafting is faster."""
        is_decoding = all(
            sequence.prompt_length <= sequence.computed_token_count == len(sequence.token_ids) - 1
            for sequence in sequences
        )
        if not (is_decoding and self._can_speculate(sequences, plan)):
            return None
        schedule, length = self._get_schedule(sequences[0]), len(sequences[0].token_ids)
        schedule.decision_length = min(schedule.decision_length, max(length, schedule.committed_length))
        choice = self._update_schedule(sequences, plan).choice
        if choice is None or length < schedule.committed_length:
            return None
        key = choice.cost.key
        self._plans.retune_plan(key, plan.key.kv_length, length)
        draft_lengths = Counter(sequences[index] for _, index in choice.draft_tokens)
        drafts: Drafts = {sequence: [] for sequence in sequences}
        for sequence, draft in choice.proposer.propose_drafts(draft_lengths).items():
            if self._scheduler.cache_manager.allocate_pages(sequence, len(sequence.token_ids) + len(draft)):
                drafts[sequence] = _truncate_at_stop_token(draft, sequence)
        try:
            if any(drafts.values()):
                return Verification(StepPlan(key, self._runner.plan_selector.get_or_compile(key)), drafts)
        except StepError:
            self._plans.discard_plan(key)
        return None

    def record_verification(self, sequence: SequenceState, key: PlanKey, start_position: int) -> None:
        """Record that the plan of `key` computed the tokens of the unfinished `sequence` from `start_position` on."""
        schedule, length = self._get_schedule(sequence), len(sequence.token_ids)
        schedule.decision_length = schedule.verified_length = length
        if sequence.request.is_batch_invariant:
            schedule.verified_chunks[start_position] = key, length - 1 - start_position

    def find_verified_step(self, token_counts: TokenCounts) -> tuple[StepPlan, TokenCounts] | None:
        """Return the step that first computed the next tokens of a preempted batch-invariant sequence, if it verified.

        Raise StepError if its plan cannot be allocated.
        """
        sequence = next(iter(token_counts))
        schedule = self._schedules.get(sequence)
        if not (schedule and sequence.computed_token_count in schedule.verified_chunks):
            return None
        key, token_count = schedule.verified_chunks[sequence.computed_token_count]
        return StepPlan(key, self._runner.plan_selector.get_or_compile(key)), {sequence: token_count}

    def remove_sequence(self, sequence: SequenceState) -> None:
        self._schedules.pop(sequence, None)
        for proposer in self._proposers:
            proposer.remove_sequence(sequence)

    def clear_sequences(self) -> None:
        """Discard the state of all sequences, after the engine cleared its caches and possibly its plans."""
        self._schedules.clear()
        for proposer in self._proposers:
            proposer.clear_sequences()
        self._plans.drop_outdated_plans()

    def _can_speculate(self, sequences: list[SequenceState], plan: StepPlan) -> bool:
        """Return whether `plan` has verification plans. A fallback for another batch size is temporary and has none."""
        runner, sequence_count = self._runner, len(sequences)
        return (
            runner.sizing.can_speculate
            and plan.key.output in VERIFICATION_OUTPUTS
            and plan.key.batch == runner.get_padded_batch_shape(sequence_count, sequence_count)
        )

    def _get_schedule(self, sequence: SequenceState) -> _DraftSchedule:
        if sequence not in self._schedules:
            length = len(sequence.token_ids)
            self._schedules[sequence] = _DraftSchedule(decision_length=length, verified_length=length - 2)
        return self._schedules[sequence]

    def _update_schedule(self, sequences: list[SequenceState], plan: StepPlan) -> _DraftSchedule:
        """Make the decisions for which the tokens are now known. The next decode step would run `plan`."""
        first_sequence, runner = sequences[0], self._runner
        schedule = self._get_schedule(first_sequence)
        decode_plans = schedule.decode_plans
        if not decode_plans or decode_plans[-1].cost.key != plan.key:
            cost = DecodeCost(plan.key, runner.estimate_step_us(plan))
            max_committed_count = 1 if plan.is_slow else COMMITTED_SUBMISSIONS * runner.get_max_step_count(plan)
            decode_plans.append(_DecodePlan(first_sequence.computed_token_count + 1, cost, max_committed_count))
        while schedule.decision_length <= len(first_sequence.token_ids):
            length = (
                schedule.decision_length if first_sequence.request.is_batch_invariant else len(first_sequence.token_ids)
            )
            while len(decode_plans) > 1 and decode_plans[1].start_length <= length:
                decode_plans.popleft()
            # A verification is often followed by another, so directly after one, only one decode step is committed.
            step_count = max(1, min(2 * (length - schedule.verified_length) - 1, decode_plans[0].max_committed_count))
            interval = max(1, step_count // COMMITTED_SUBMISSIONS)
            schedule.choice = self._choose_drafts(sequences, decode_plans[0].cost, length, interval)
            if schedule.choice is None:
                schedule.committed_length = max(schedule.committed_length, length + step_count)
            schedule.decision_length = max(length + 1, min(length + interval, schedule.committed_length))
        return schedule

    def _choose_drafts(
        self, sequences: list[SequenceState], decode_cost: DecodeCost, length: int, interval: int
    ) -> _DraftChoice | None:
        """Return the best drafts that a ready plan can verify, or None if decoding is as fast.

        `length` is the token count of `sequences[0]`, and `interval` the token count until the next decision.
        """
        sequence_count = len(sequences)
        costs = self._plans.list_costs(decode_cost, sequences[0].pinned_plans, length)
        lengths = [length, *(len(sequence.token_ids) for sequence in sequences[1:])]
        max_row_count = self._runner.sizing.count_draft_state_slots(sequence_count, len(self._scheduler.running))
        best_choice = ready_choice = None
        best_rate = ready_rate = MIN_SPEEDUP
        for proposer in self._proposers:
            draft_tokens = _rank_draft_tokens(proposer, sequences, lengths)[:max_row_count]
            row_count, expected_count = 0, float(sequence_count)
            for cost in costs if draft_tokens else ():
                new_tokens = draft_tokens[row_count : cost.key.batch.token_count - sequence_count]
                row_count += len(new_tokens)
                expected_count += sum(acceptance for acceptance, _ in new_tokens)
                draft_us = proposer.estimate_us(sequence_count, ceil_div(row_count, sequence_count))
                step_count = cost.step_count + (HOST_ROUND_TRIP_US + draft_us) / decode_cost.time_us
                rate = expected_count / sequence_count / step_count
                if rate > best_rate:
                    best_rate, best_choice = rate, _DraftChoice(rate, cost, proposer, draft_tokens[:row_count])
                if rate > ready_rate and cost.is_ready:
                    ready_rate, ready_choice = rate, _DraftChoice(rate, cost, proposer, draft_tokens[:row_count])
        actual_rate, elapsed_count = (ready_rate, ready_choice.cost.step_count) if ready_choice else (1, interval)
        if best_choice and best_rate > MIN_SPEEDUP * actual_rate:
            missed_count = elapsed_count * (1 - actual_rate / best_rate)
            self._plans.record_missed_steps(best_choice.cost.key, missed_count, decode_cost.time_us, length)
        return ready_choice


def _rank_draft_tokens(
    proposer: Proposer, sequences: list[SequenceState], lengths: list[int]
) -> list[tuple[float, int]]:
    """Return the acceptance and the sequence index of each token that may be drafted, by descending acceptance."""
    draft_tokens = [
        (acceptance, index)
        for index, (sequence, length) in enumerate(zip(sequences, lengths, strict=True))
        for acceptance in proposer.estimate_acceptance(sequence, length)[: sequence.max_length - 1 - length]
    ]
    return sorted(draft_tokens, reverse=True)


def _truncate_at_stop_token(draft: list[int], sequence: SequenceState) -> list[int]:
    return list(takewhile(lambda token_id: token_id not in sequence.request.stop_token_ids, draft))
