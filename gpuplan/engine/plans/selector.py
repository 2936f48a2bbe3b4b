"""Chooses the plan of each step, so that a request rarely waits for the planner or the driver's compiler."""

import pickle
import traceback
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

from gpuplan.engine.plans.keys import (
    FUSED_OUTPUTS,
    AnyPlanKey,
    BatchBinder,
    PlanKey,
    StepOutput,
    build_graph,
    get_kv_length,
    get_phase_name,
)
from gpuplan.engine.plans.pinning import PinnedPlans, PlanTimes
from gpuplan.engine.sampling.sampler import SamplerConfig
from gpuplan.runtime.executable_cache import CacheEntry, ExecutableCache
from gpuplan.runtime.model_source import ModelSource
from specs.support.errors import DeviceError, OutOfMemoryError
from specs.support.integers import ceil_div

if TYPE_CHECKING:
    from gpuplan.engine.plans.background import BackgroundCompiler

MAX_CACHED_EXECUTABLES = 128
# A prompt with fixed plans splits a prefill chunk into at most this many steps of a smaller plan. Beyond that, waiting
# for the ideal plan is usually faster.
MAX_FALLBACK_STEP_COUNT = 8
MAX_PINNED_PROMPTS = 4096


class StepError(Exception):
    """Planning or allocation failed before the step was submitted, so the device and the caches are intact."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(cause)
        self.cause = cause


@contextmanager
def convert_step_errors() -> Iterator[None]:
    """Convert any error to a StepError, unless the device itself has failed."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DeviceError) and not isinstance(error, OutOfMemoryError):
            raise
        traceback.clear_frames(error.__traceback__)  # they refer to the buffers allocated so far
        raise StepError(error) from error


class PlanSelector:
    """A step's ideal plan is the one for its size and KV length buckets. A fallback is any other that can run it."""

    def __init__(self, source: ModelSource, bind_batch: BatchBinder, executable_cache: ExecutableCache) -> None:
        self.compiled_plans: dict[PlanKey, float] = {}  # those that can serve as fallbacks, with their estimates
        self.has_run_step = False
        self._source = source
        self._bind_batch = bind_batch
        self._executable_cache = executable_cache
        self._errors: dict[AnyPlanKey, Exception] = {}
        self._pinned_plans: dict[int, PinnedPlans] = {}  # by the hash of a prompt, least recently used first
        self._background_compiler: BackgroundCompiler | None = None
        self._pending_keys: set[AnyPlanKey] = set()
        self._background_failures: set[AnyPlanKey] = set()
        executable_cache.max_entry_count = MAX_CACHED_EXECUTABLES
        executable_cache.retains_plans = True  # the buckets bound their number

    @property
    def has_pending_plans(self) -> bool:
        return bool(self._pending_keys)

    def get_or_compile(self, key: AnyPlanKey, show_progress: bool = False) -> CacheEntry:
        """Return the executable of `key`.

        Raise StepError unless the device itself has failed. Errors are cached, since planning is slow.
        """
        if self._errors and key in self._errors:
            raise StepError(self._errors[key])
        try:
            with convert_step_errors():
                entry = self._executable_cache.get_or_compile(
                    _get_graph_key(key),
                    partial(build_graph, key, self._bind_batch),
                    get_kv_length(key),
                    get_phase_name(key),
                    show_progress=show_progress,
                )
        except StepError as error:
            self._errors[key] = error.cause
            raise
        self._register_plan(key)
        return entry

    def _register_plan(self, key: AnyPlanKey) -> None:
        is_new = isinstance(key, PlanKey) and key not in self.compiled_plans
        if is_new and (time_us := self._get_estimated_us(key)) is not None:
            self.compiled_plans[cast(PlanKey, key)] = time_us

    def _get_estimated_us(self, key: AnyPlanKey) -> float | None:
        return self._executable_cache.get_estimated_us(_get_graph_key(key), get_kv_length(key))

    def select_plan(
        self,
        ideal_key: PlanKey,
        token_count: int,
        sequence_count: int,
        pinned_plans: PinnedPlans | None = None,
        position: int = 0,
    ) -> PlanKey:
        """Return `ideal_key` if it is compiled or has no fallback, and otherwise the cheapest fallback.

        A fallback may be smaller than the step, which must then be split. With `pinned_plans`, only those that it
        allows at `position` are used.
        """
        is_fixed = pinned_plans is not None and pinned_plans.is_fixed
        if not is_fixed and ideal_key in self._background_failures and ideal_key not in self._errors:
            with suppress(StepError):  # then a fallback is better than failing the step
                self.get_or_compile(ideal_key)
                self._background_failures.remove(ideal_key)
        plan_times: PlanTimes = self.compiled_plans
        if pinned_plans:
            plan_times = pinned_plans.select_plans(plan_times, position)
        if (ideal_key in plan_times and ideal_key not in self._errors) or (
            pinned_plans and position >= pinned_plans.ideal_position
        ):
            return ideal_key
        min_token_count = ceil_div(token_count, MAX_FALLBACK_STEP_COUNT) if is_fixed else 0
        has_images = ideal_key.batch.has_images
        if has_images:  # a split could fall inside an image
            min_token_count = token_count
        plan_times = {
            key: time_us
            for key, time_us in plan_times.items()
            if key.batch.token_count >= min_token_count
            and key.batch.has_images >= has_images
            and key not in self._errors
        }
        return _find_cheapest_fallback(ideal_key, token_count, sequence_count, plan_times) or ideal_key

    def pin_plans(self, prompt_token_ids: Iterable[int], output: StepOutput, ideal_position: int | None) -> PinnedPlans:
        """Return the plans on which this prompt first ran, so that it always runs on the same ones."""
        prompt_hash = hash((output, *prompt_token_ids))
        pinned_plans = self._pinned_plans.pop(prompt_hash, None) or PinnedPlans(self.compiled_plans, ideal_position)
        if len(self._pinned_plans) >= MAX_PINNED_PROMPTS:
            del self._pinned_plans[next(iter(self._pinned_plans))]
        self._pinned_plans[prompt_hash] = pinned_plans
        return pinned_plans

    def compile_in_background(self, key: PlanKey, logits_width: int) -> None:
        """Start compiling the plan of `key`, after any samplers that it needs, unless that was done before."""
        if key in self.compiled_plans or key in self._pending_keys or key in self._background_failures:
            return
        if not self.compiled_plans or self._is_larger_prefill_plan_pending(key):
            return
        if key.has_separate_sampler:
            for has_logprobs in (False, True):
                sampler_config = SamplerConfig(key.sampled_row_count, logits_width, has_logprobs)
                if sampler_config not in self._pending_keys and self._get_estimated_us(sampler_config) is None:
                    self._submit_job(sampler_config)
        self._submit_job(key)

    def _is_larger_prefill_plan_pending(self, key: PlanKey) -> bool:
        """A prompt on a small fallback passes through every smaller size, whose plans would delay later jobs."""
        return not (key.is_decode or key.is_verification) and any(
            isinstance(pending_key, PlanKey)
            and (pending_key.output, pending_key.is_decode) == (key.output, False)
            and pending_key.batch.token_count > key.batch.token_count
            for pending_key in self._pending_keys
        )

    def _submit_job(self, key: AnyPlanKey) -> None:
        from gpuplan.engine.plans.background import BackgroundCompiler
        from gpuplan.engine.plans.worker import PlanningJob

        cache = self._executable_cache
        devices = [stage.require_device("planning") for stage in cache.stage_caches]
        self._background_compiler = self._background_compiler or BackgroundCompiler([device.gpu for device in devices])
        options, profiles = replace(cache.options, kv_length=get_kv_length(key)), [device.profile for device in devices]
        self._pending_keys.add(key)
        self._background_compiler.submit_job(
            PlanningJob(key, self._pickled_source, profiles, cache.split_points, options)
        )

    @cached_property
    def _pickled_source(self) -> bytes:
        """The pickled spec and checkpoint, or b"" if the spec is too deeply nested to pickle.

        Each background job then fails, and the engine plans in-process.
        """
        with suppress(RecursionError):
            return pickle.dumps(tuple(self._source))
        return b""

    def install_background_plans(self, wait: bool = False) -> None:
        """Make the finished background plans available. With `wait`, first wait for all that are pending."""
        if self._background_compiler is None:
            return
        if wait:
            self._background_compiler.wait_until_idle()
        while self._background_compiler.results:
            key, result = self._background_compiler.results.popleft()
            self._pending_keys.discard(key)
            if result is None:
                self._background_failures.add(key)
            elif self._get_estimated_us(key) is None:  # a step may have compiled it meanwhile
                self._install_plan(key, result.pickled_plans)

    def _install_plan(self, key: AnyPlanKey, pickled_plans: bytes) -> None:
        cache = self._executable_cache
        cache.add_plans(_get_graph_key(key), get_kv_length(key), get_phase_name(key), pickle.loads(pickled_plans))
        self._register_plan(key)
        # Under a memory limit its buffers wait for its first step, since they could displace those in use.
        if all(stage.memory_limit is None for stage in cache.stage_caches):
            with suppress(StepError):  # `select_plan` avoids a plan with an error
                self.get_or_compile(key)

    def clear_errors(self) -> None:
        self._errors.clear()

    def clear_plans(self) -> None:
        """Discard all plans and stop background compilation, after the executable cache was cleared."""
        if self._background_compiler:
            self._background_compiler.close()
        self._background_compiler = None
        for collection in (self.compiled_plans, self._pinned_plans, self._pending_keys, self._background_failures):
            collection.clear()
        self.clear_errors()


def _get_graph_key(key: AnyPlanKey) -> Hashable:
    """Return `key` without its KV length, on which the graph does not depend."""
    return key[:2] if isinstance(key, PlanKey) else key


def _find_cheapest_fallback(
    ideal_key: PlanKey, token_count: int, sequence_count: int, plan_times: PlanTimes
) -> PlanKey | None:
    """Return the plan of the same phase that runs the step in the least estimated time, if any."""
    outputs = (StepOutput.LAST_LOGITS, ideal_key.output) if ideal_key.output in FUSED_OUTPUTS else (ideal_key.output,)
    candidates = [
        key for output in outputs for key in plan_times if (key.output, key.is_decode) == (output, ideal_key.is_decode)
    ]
    # Estimates for different KV lengths are not comparable, so each shape keeps only its closest KV length.
    # On a tie it keeps the later plan, which needs no separate sampler.
    candidates.sort(key=lambda key: -max(key.kv_length / ideal_key.kv_length, ideal_key.kv_length / key.kv_length))
    closest_by_shape = {key.batch: key for key in candidates}

    def estimate_total_us(key: PlanKey) -> float:
        step_count = max(
            ceil_div(token_count, key.batch.token_count), ceil_div(sequence_count, key.batch.sequence_count)
        )
        return step_count * plan_times[key]

    return min(closest_by_shape.values(), key=estimate_total_us, default=None)
