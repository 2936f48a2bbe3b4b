"""The costs of the plans that verify drafts, and the rule for compiling them.

No such plan is compiled at start-up. One is compiled in the background once it would have saved some time, so a model
whose drafts are not accepted never pays for any.
"""

import math
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpuplan.engine.config import MAX_DRAFT_LENGTH
from gpuplan.engine.model_runner import ModelRunner
from gpuplan.engine.plan_policy import PREFETCH_TOKENS
from gpuplan.engine.plans.keys import VERIFICATION_OUTPUTS, PlanKey
from gpuplan.engine.plans.pinning import PinnedPlans, PlanTimes
from gpuplan.engine.plans.selector import StepError
from gpuplan.runtime.buckets import get_token_bucket

MAX_VERIFIED_TOKENS = 256  # per step. Larger steps are bound by arithmetic, so that a drafted token costs a full one
# Until a plan is estimated, each further row is assumed to add this fraction of a single-row step. It is 0.09 for an
# 8B model on an H100, and more where arithmetic is slower, so this underestimate favors compiling a plan.
ASSUMED_ROW_COST = 0.1
# A plan is compiled once it would have saved both of these.
MIN_MISSED_STEPS = 4
MIN_MISSED_US = 20_000
BACKGROUND_COMPILE_US = 1e6  # the typical time of a background job whose plan and shaders are in the disk caches


class DecodeCost(NamedTuple):
    key: PlanKey
    time_us: float


class VerificationCost(NamedTuple):
    key: PlanKey
    step_count: float  # its time, in decode steps
    is_ready: bool


class VerificationPlans:
    """Lengths count the tokens of a batch's first sequence, and `pinned_plans` are that sequence's.

    Plans round differently, so a reproducible prompt starts to use each at the same length as in its first run. With
    fixed plans that length must not depend on timing either, so only such a request may have to wait for the worker.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._ready_plans: dict[PlanKey, float] = {}  # the time beyond a decode step's, or NaN if unknown
        self._failed_keys: set[PlanKey] = set()
        self._pending_key: PlanKey | None = None
        self._deadline_length = 0  # at which a request with fixed plans starts to use `_pending_key`
        self._missed_step_count = 0.0
        self._pinned_verification_plans: WeakKeyDictionary[PinnedPlans, PinnedPlans] = WeakKeyDictionary()
        self._costs: dict[tuple[DecodeCost, int], list[VerificationCost]] = {}

    def drop_outdated_plans(self) -> None:
        """Discard the ready plans if the runner has discarded them, and cancel the pending request."""
        self._pending_key = None
        if not self._ready_plans.keys() <= self._runner.plan_selector.compiled_plans.keys():
            for collection in (self._ready_plans, self._pinned_verification_plans, self._costs):
                collection.clear()

    def list_costs(
        self, decode_cost: DecodeCost, pinned_plans: PinnedPlans | None, sequence_length: int
    ) -> list[VerificationCost]:
        """Return the cost of each verification plan for the batch of `decode_cost`, by ascending token count."""
        if self._pending_key:
            self._poll_pending_plan(self._pending_key, bool(pinned_plans and pinned_plans.is_fixed), sequence_length)
        ready_plans: PlanTimes = self._ready_plans
        if pinned_plans:
            if pinned_plans not in self._pinned_verification_plans:
                self._pinned_verification_plans[pinned_plans] = PinnedPlans(ready_plans, None)
            ready_plans = self._pinned_verification_plans[pinned_plans].select_plans(ready_plans, sequence_length)
        cache_key = decode_cost, len(ready_plans)  # pinning omits only the latest plans
        if cache_key not in self._costs:
            self._costs[cache_key] = self._compute_costs(decode_cost, ready_plans)
        return self._costs[cache_key]

    def record_missed_steps(self, key: PlanKey, step_count: float, decode_us: float, length: int) -> None:
        """Record that the plan of `key` would have saved `step_count` decode steps. Request it at the threshold."""
        if self._can_request_plan(key):
            self._missed_step_count += step_count
            if self._missed_step_count >= max(MIN_MISSED_STEPS, MIN_MISSED_US / decode_us):
                self._missed_step_count = 0
                self._request_plan(key, length + math.ceil(BACKGROUND_COMPILE_US / decode_us))

    def retune_plan(self, key: PlanKey, kv_length: int, length: int) -> None:
        """Compile the plan of `key` for the bucket `kv_length`, if it was planned for another."""
        if key.kv_length != kv_length and self._can_request_plan(ideal_key := key._replace(kv_length=kv_length)):
            self._request_plan(ideal_key, length + PREFETCH_TOKENS)

    def discard_plan(self, key: PlanKey) -> None:
        """Stop using a plan that could not be compiled or allocated."""
        self._failed_keys.add(key)
        self._costs.clear()

    def _can_request_plan(self, key: PlanKey) -> bool:
        return not (self._pending_key or key in self._ready_plans or key in self._failed_keys)

    def _request_plan(self, key: PlanKey, deadline_length: int) -> None:
        runner = self._runner
        if runner.executable_cache.device and not runner.config.require_ideal_plans:
            self._pending_key, self._deadline_length = key, deadline_length
            runner.plan_selector.compile_in_background(key, runner.logits_width)
        else:
            self._install_plan(key)

    def _poll_pending_plan(self, key: PlanKey, is_fixed: bool, length: int) -> None:
        selector = self._runner.plan_selector
        if is_fixed and length < self._deadline_length:
            return
        if is_fixed and key not in selector.compiled_plans:
            selector.install_background_plans(wait=True)
        if key in selector.compiled_plans:
            self._pending_key = None
            self._install_plan(key)
        elif not selector.has_pending_plans:
            self._pending_key = None
            self.discard_plan(key)

    def _install_plan(self, key: PlanKey) -> None:
        selector = self._runner.plan_selector
        try:
            selector.get_or_compile(key)
        except StepError:
            self.discard_plan(key)
            return
        plan_times, decode_batch = selector.compiled_plans, replace(key.batch, token_count=key.batch.sequence_count)
        decode_keys = [
            PlanKey(decode_batch, output, key.kv_length)
            for output, verification_output in VERIFICATION_OUTPUTS.items()
            if verification_output is key.output
        ]
        decode_us = next(filter(None, map(plan_times.get, decode_keys)), math.nan)
        self._ready_plans[key] = plan_times.get(key, math.nan) - decode_us

    def _compute_costs(self, decode_cost: DecodeCost, ready_plans: PlanTimes) -> list[VerificationCost]:
        batch, output, kv_length = decode_cost.key
        ready_keys = {  # of each size, the one with the closest KV length comes last
            key.batch: key
            for key in sorted(ready_plans, key=lambda key: -abs(math.log(key.kv_length / kv_length)))
            if key.output is VERIFICATION_OUTPUTS[output] and key not in self._failed_keys
        }
        keys, step_counts = [], {batch.sequence_count: 1.0}
        for token_count in list_verification_sizes(batch.sequence_count, self._runner.max_logit_row_count):
            ideal_key = PlanKey(replace(batch, token_count=token_count), VERIFICATION_OUTPUTS[output], kv_length)
            keys.append(key := ready_keys.get(ideal_key.batch, ideal_key))
            if not math.isnan(added_us := ready_plans.get(key, math.nan)):
                step_counts[token_count] = 1 + max(0, added_us) / decode_cost.time_us
        return [
            VerificationCost(key, _interpolate_cost(step_counts, key.batch.token_count), key in ready_plans)
            for key in keys
            if key not in self._failed_keys
        ]


def list_verification_sizes(sequence_count: int, max_token_count: int = MAX_VERIFIED_TOKENS) -> list[int]:
    """Return the token counts of the plans that verify drafts for a decode plan of `sequence_count` rows."""
    limit = min(max_token_count, MAX_VERIFIED_TOKENS, sequence_count * (1 + MAX_DRAFT_LENGTH))
    return [count for count in range(sequence_count + 1, limit + 1) if get_token_bucket(count) == count]


def _interpolate_cost(step_counts: dict[int, float], token_count: int) -> float:
    """Return the time of `token_count` rows, from `step_counts` by ascending row count, the first a decode step's."""
    row_counts = list(step_counts)
    min_row_count, max_row_count = row_counts[0], row_counts[-1]
    row_cost = ASSUMED_ROW_COST / (1 + ASSUMED_ROW_COST * (min_row_count - 1))
    if max_row_count > min_row_count:
        row_cost = (step_counts[max_row_count] - 1) / (max_row_count - min_row_count)
    return float(np.interp(token_count, row_counts, list(step_counts.values()))) + row_cost * max(
        0, token_count - max_row_count
    )
