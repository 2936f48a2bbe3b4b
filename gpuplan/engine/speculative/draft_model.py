"""Drafts with a smaller model, or with the checkpoint's own draft head.

Either has its own caches, and computes a sequence's new tokens only when it drafts for it. It samples with the
request's seed, so that where the two distributions are close, both tend to sample the same token.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from executors.interface import Array, RunFuture
from gpuplan.engine import plan_policy
from gpuplan.engine.cache.manager import KVCacheManager
from gpuplan.engine.cache.sequence import SequenceState
from gpuplan.engine.config import EngineConfig
from gpuplan.engine.model_runner import ModelRunner, StepPlan
from gpuplan.engine.plans.keys import StepOutput
from gpuplan.engine.plans.selector import StepError
from gpuplan.engine.request import Request, RequestHandle
from gpuplan.engine.speculative.proposer import HOST_ROUND_TRIP_US, AcceptanceRate, Drafts
from gpuplan.engine.speculative.verification_plans import ASSUMED_ROW_COST
from gpuplan.runtime.buckets import MIN_PREFILL_TOKENS
from gpuplan.support.console import log_message
from gpuplan.support.token_lists import count_common_prefix
from specs.ir.sampling import NEXT_FEATURES
from specs.support.errors import OutOfMemoryError, UserError

DRAFTING_ERRORS = (StepError, UserError, OutOfMemoryError)  # after which the main model continues alone
MAX_DRAFT_STEPS = 7
ACCEPTANCE_PRIOR = 0.75
# Acceptance is measured only by drafting, so without drafts an estimate decays to the prior with this half-life.
IDLE_HALF_LIFE_TOKENS = 256
MAX_PENDING_FEATURES = 2048  # rows on the host per sequence. Beyond it, a head restarts at the oldest retained row


@dataclass(eq=False)
class _DraftState:
    """The proposer's state for one sequence of the main model."""

    observed_length: int
    rate: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(ACCEPTANCE_PRIOR))
    draft: list[int] = field(default_factory=list)  # proposed at `observed_length`, and not yet compared
    sequence: SequenceState | None = None  # in the drafting model. Positions beyond its tokens are speculative
    token_offset: int = 0  # the position of that sequence's first token in the main model's
    features: list[Array] = field(default_factory=list)  # the main model's, which a head has yet to read
    features_start: int = 0  # the token position of features[0]

    def discard_features(self, row_count: int) -> None:
        if row_count > 0:
            del self.features[:row_count]
            self.features_start += row_count

    def get_features(self, start: int, stop: int) -> list[Array]:
        """Return the features of the token before each of the head's positions from `start` to `stop`."""
        offset = self.token_offset - 1 - self.features_start
        return self.features[offset + start : offset + stop]


class DraftModelProposer:
    """A head reads each token together with the main model's features of the token before it."""

    def __init__(self, main_runner: ModelRunner, runner: ModelRunner) -> None:
        self._main_runner = main_runner
        self._runner = runner
        self._is_head = runner.is_draft_head
        self._is_disabled = False
        self._config: EngineConfig | None = None  # the main model's, for which the plans were compiled
        self._step_us = 0.0  # of one sequence
        self._cache_manager = KVCacheManager()
        self._states: dict[SequenceState, _DraftState] = {}

    def precompile_plans(self, prompt_length: int) -> None:
        """Compile the plans that draft after a prompt of `prompt_length` tokens, unless they have fallbacks."""
        if self._is_disabled or not self._main_runner.sizing.can_speculate:
            return
        try:
            self._compile_plans(prompt_length)
        except DRAFTING_ERRORS as error:
            if not self._is_head:  # the user asked for this model
                raise error.cause if isinstance(error, StepError) else error from None
            self._disable_drafting(error)

    def record_features(self, sequence: SequenceState, start_position: int, rows: Array) -> None:
        """Store `rows`, the main model's features from `start_position` on, and discard any later features."""
        if self._is_head and not self._is_disabled:
            state = self._get_state(sequence)
            if not 0 <= start_position - state.features_start <= len(state.features):
                state.features_start = start_position
            state.features[start_position - state.features_start :] = rows
            state.discard_features(len(state.features) - MAX_PENDING_FEATURES)

    def estimate_acceptance(self, sequence: SequenceState, length: int) -> list[float]:
        if self._main_runner.executable_cache.memory_limit is not None and not self._is_disabled:
            self._disable_drafting("the device ran out of memory")
        if self._config is not self._main_runner.config:
            self.precompile_plans(length)
        sizing, state = self._runner.sizing, self._get_state(sequence)
        if self._is_disabled or (self._is_head and not state.features):
            return []
        self._observe_tokens(state, sequence.token_ids[state.observed_length : length])
        max_step_count = sizing.max_in_flight_count if sizing.traits.is_recurrent else MAX_DRAFT_STEPS  # per-step state
        step_count = min(max_step_count, sizing.graph_context_length - length)
        return [state.rate.value**count for count in range(1, step_count + 1)]

    def estimate_us(self, sequence_count: int, draft_length: int) -> float:
        step_us = self._step_us * (1 + ASSUMED_ROW_COST * (sequence_count - 1))
        return HOST_ROUND_TRIP_US + (draft_length + 0.5) * step_us  # the first step often has several tokens

    def propose_drafts(self, draft_lengths: Mapping[SequenceState, int]) -> Drafts:
        states, step_count = (
            {sequence: self._states[sequence] for sequence in draft_lengths},
            max(draft_lengths.values()),
        )
        try:
            batch = {
                draft_sequence: state
                for sequence, state in states.items()
                if (draft_sequence := self._synchronize_sequence(sequence, state, states.values(), step_count))
            }
            for state, draft in self._run_steps(batch, step_count).items() if batch else ():
                state.draft = list(takewhile(range(self._main_runner.vocab_size).__contains__, draft))
        except DRAFTING_ERRORS as error:
            self._disable_drafting(error)
            return {}
        return {sequence: state.draft[: draft_lengths[sequence]] for sequence, state in states.items()}

    def remove_sequence(self, sequence: SequenceState) -> None:
        if state := self._states.pop(sequence, None):
            self._release_sequence(state)

    def clear_sequences(self) -> None:
        self._states.clear()
        if self._config and not self._is_disabled:
            self._cache_manager = self._runner.create_cache_manager()

    def _compile_plans(self, prompt_length: int) -> None:
        runner, config = self._runner, self._main_runner.config
        if self._config is not config:
            for state in self._states.values():
                state.sequence = None
            enable_prefix_caching = config.enable_prefix_caching and not self._is_head  # its key omits the features
            runner.configure(
                EngineConfig(
                    config.max_sequence_count,
                    config.cache_tokens,
                    enable_prefix_caching,
                    require_ideal_plans=config.require_ideal_plans,
                    fix_pinned_plans=config.fix_pinned_plans,
                )
            )
            self._cache_manager = runner.create_cache_manager()
            max_count = runner.config.max_sequence_count
            for token_count, sequence_count in ((2, 1), (max_count, max_count), (2 * max_count, max_count), (1, 1)):
                key = runner.get_ideal_plan_key(token_count, sequence_count, StepOutput.TOKEN, prompt_length)
                entry = runner.plan_selector.get_or_compile(key, show_progress=True)
            self._config, self._step_us = config, runner.estimate_step_us(StepPlan(key, entry))
        chunk_size = min(prompt_length, runner.prefill_chunk_size)
        key = runner.get_ideal_plan_key(chunk_size, 1, StepOutput.TOKEN, 0)
        plan_times = runner.plan_selector.compiled_plans
        if all(compiled_key.batch.token_count < key.batch.token_count // 4 for compiled_key in plan_times):
            runner.precompile_plan(key)

    def _disable_drafting(self, reason: object) -> None:
        log_message(f"The draft {'head' if self._is_head else 'model'} is not used: {reason}")
        self._is_disabled = True
        self._states.clear()
        self._runner.executable_cache.clear_state()

    def _get_state(self, sequence: SequenceState) -> _DraftState:
        if sequence not in self._states:
            self._states[sequence] = _DraftState(len(sequence.token_ids))
        return self._states[sequence]

    def _observe_tokens(self, state: _DraftState, token_ids: list[int]) -> None:
        """Compare the main model's new `token_ids` with the last draft."""
        if not token_ids:
            return
        accepted_count = count_common_prefix(state.draft, token_ids)
        for index in range(min(accepted_count + 1, len(state.draft), len(token_ids))):
            state.rate.record_outcome(index < accepted_count)
        if not state.draft:
            state.rate.decay_observations(0.5 ** (len(token_ids) / IDLE_HALF_LIFE_TOKENS))
        elif state.sequence and not self._is_head:  # a head computes them again, from the main model's features
            state.sequence.token_ids += state.draft[:accepted_count]
        state.draft, state.observed_length = [], state.observed_length + len(token_ids)

    def _synchronize_sequence(
        self, main_sequence: SequenceState, state: _DraftState, batch: Collection[_DraftState], step_count: int
    ) -> SequenceState | None:
        """Return the drafting model's sequence with the tokens of `main_sequence`, or None if its cache is full."""
        manager, sequence = self._cache_manager, state.sequence
        if sequence:
            length = len(main_sequence.token_ids) - state.token_offset
            manager.truncate_sequence(sequence, min(sequence.computed_token_count, len(sequence.token_ids), length - 1))
            if self._is_head and state.token_offset + sequence.computed_token_count <= state.features_start:
                self._release_sequence(state)
        if sequence := state.sequence:
            sequence.token_ids += self._clip_tokens(main_sequence, state.token_offset + len(sequence.token_ids))
            manager.commit_computed_tokens(sequence, cache_prefix=False)
        elif not (sequence := self._create_sequence(main_sequence, state, batch)):
            return None
        return sequence if manager.allocate_pages(sequence, len(sequence.token_ids) + step_count - 1) else None

    def _create_sequence(
        self, main_sequence: SequenceState, state: _DraftState, batch: Collection[_DraftState]
    ) -> SequenceState | None:
        resident_states = [other_state for other_state in self._states.values() if other_state.sequence]
        if len(resident_states) >= self._runner.config.max_sequence_count:
            if not (
                idle_state := next((other_state for other_state in resident_states if other_state not in batch), None)
            ):
                return None
            self._release_sequence(idle_state)
        state.token_offset = state.features_start + 1 if self._is_head else 0
        main_request = main_sequence.request
        request = Request(
            self._clip_tokens(main_sequence, state.token_offset),
            sampling_params=main_request.sampling_params.override(repeat_penalty=1),  # keeps the fused sampler
            seed=main_request.seed,
            max_cached_length=main_request.max_cached_length,
        )
        sequence = SequenceState(RequestHandle(request, lambda _: None), self._runner.context_length)
        if main_request.is_reproducible:  # drafts decide which plan of the main model computes a token
            plan_policy.pin_sequence_plans(self._runner, sequence)
        state.sequence = sequence if self._cache_manager.allocate_sequence(sequence) else None
        return state.sequence

    def _clip_tokens(self, main_sequence: SequenceState, start: int) -> list[int]:
        """Return the tokens from `start`. Models of one family may pad their vocabularies to different sizes."""
        max_token_id = self._runner.vocab_size - 1
        return [min(token_id, max_token_id) for token_id in main_sequence.token_ids[start:]]

    def _release_sequence(self, state: _DraftState) -> None:
        if sequence := state.sequence:
            state.sequence, sequence.is_finished = None, True
            self._cache_manager.commit_computed_tokens(sequence, cache_prefix=True)
            self._cache_manager.free_sequence(sequence)

    def _run_steps(self, batch: dict[SequenceState, _DraftState], step_count: int) -> dict[_DraftState, list[int]]:
        """Return up to `step_count` tokens for those sequences of `batch` that fit in the compiled plans."""
        runner = self._runner
        runner.plan_selector.install_background_plans()
        for sequence, state in batch.items():
            while sequence.uncomputed_token_count > MIN_PREFILL_TOKENS:
                token_count = min(sequence.uncomputed_token_count - 1, runner.prefill_chunk_size)
                plan = plan_policy.select_step_plan(runner, [sequence], token_count)
                self._submit_tokens(plan, {sequence: state}, min(token_count, plan.key.batch.token_count))
        batch = dict(batch)
        while not _fits_plan(batch, plan := self._select_plan(batch)):
            batch.popitem()
        runs, sequences = [self._submit_tokens(plan, batch, MIN_PREFILL_TOKENS)], list(batch)
        for state in batch.values():
            state.discard_features(len(state.features) - 1)
        for _ in range(step_count - 1):
            previous_row_count = plan.key.batch.sequence_count
            plan = plan_policy.select_step_plan(runner, sequences, len(sequences))
            if plan.key.batch.sequence_count < len(sequences):
                break
            if plan.key.batch.sequence_count == previous_row_count:
                runs.append(self._submit_step(plan, batch, [1] * len(batch), runs[-1], None))
            else:
                outputs = {name: rows[: len(batch)] for name, rows in runs[-1].result().items()}
                token_ids = outputs["next"].clip(0).tolist()
                runs.append(self._submit_step(plan, batch, [1] * len(batch), token_ids, outputs.get(NEXT_FEATURES)))
        drafts = np.stack([run.result()["next"][: len(batch)] for run in runs], axis=1).tolist()
        return dict(zip(batch.values(), drafts, strict=True))

    def _select_plan(self, batch: Collection[SequenceState]) -> StepPlan:
        token_count = sum(sequence.uncomputed_token_count for sequence in batch)
        return plan_policy.select_step_plan(self._runner, list(batch), token_count)

    def _submit_tokens(self, plan: StepPlan, batch: dict[SequenceState, _DraftState], max_count: int) -> RunFuture:
        """Submit up to `max_count` uncomputed tokens of each sequence."""
        token_counts, token_ids, features = [], [], []
        for sequence, state in batch.items():
            start = sequence.computed_token_count
            token_counts.append(token_count := min(max_count, sequence.uncomputed_token_count))
            token_ids += sequence.token_ids[start : start + token_count]
            features += state.get_features(start, start + token_count)
        run = self._submit_step(plan, batch, token_counts, token_ids, np.stack(features) if self._is_head else None)
        for sequence in batch:
            self._cache_manager.commit_computed_tokens(sequence, cache_prefix=False)
        return run

    def _submit_step(
        self,
        plan: StepPlan,
        batch: dict[SequenceState, _DraftState],
        token_counts: list[int],
        tokens: list[int] | RunFuture,
        features: Array | None,
    ) -> RunFuture:
        chunks = [
            self._cache_manager.advance_sequence(sequence, token_count)[0]._replace(rng_offset=state.token_offset)
            for (sequence, state), token_count in zip(batch.items(), token_counts, strict=True)
        ]
        sampling_params = [sequence.request.sampling_params for sequence in batch]
        return self._runner.submit_forward(plan, [chunks], tokens, sampling_params, features=features)


def _fits_plan(batch: Collection[SequenceState], plan: StepPlan) -> bool:
    token_count = sum(sequence.uncomputed_token_count for sequence in batch)
    return token_count <= plan.key.batch.token_count and len(batch) <= plan.key.batch.sequence_count
