"""The generation loop: admits requests, runs steps, and recovers from their errors."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse

from executors.locking import RUNTIME_LOCK, synchronized
from gpuplan.engine import plan_policy
from gpuplan.engine.cache.manager import KVCacheManager
from gpuplan.engine.cache.sequence import SequenceState
from gpuplan.engine.config import EngineConfig
from gpuplan.engine.model_runner import ModelRunner
from gpuplan.engine.output_processor import OutputProcessor
from gpuplan.engine.plans.keys import get_fused_output
from gpuplan.engine.plans.selector import StepError
from gpuplan.engine.request import CacheFullError, FailedEvent, Request, RequestEvent, RequestHandle
from gpuplan.engine.scheduler import Scheduler
from gpuplan.engine.speculative.speculator import Speculator
from gpuplan.engine.step_pipeline import CheckError, StepPipeline
from planner.plan.errors import MemoryLimitError
from specs.ir.sampling import SamplingParams
from specs.support.errors import DeviceError, UserError
from specs.support.integers import floor_power_of_two

TYPICAL_OUTPUT_TOKENS = 256  # reserved for a request without `max_tokens`
MAX_LOGITS_BYTES = 64 << 20  # per step that outputs the logits of every token
IDLE_POLL_SECONDS = 0.1
SHUTDOWN_MESSAGE = "the model was shut down"


class EngineCore:
    """The generation loop. Any thread may add or cancel a request, or run a step, which holds `RUNTIME_LOCK`."""

    def __init__(self, runner: ModelRunner, draft_runner: ModelRunner | None = None) -> None:
        """`draft_runner` runs a draft model, or the draft head of the model of `runner`."""
        self.runner = runner
        self.failure: Exception | None = None  # once set, no request runs
        self.on_step_end: Callable[[], None] | None = None
        self._new_sequences: deque[SequenceState] = deque()  # added since the last step
        self._has_work = threading.Condition()  # guards `failure` against `add_request`
        self._scheduler = Scheduler()
        self._speculator = Speculator(runner, self._scheduler, draft_runner)
        self._output_processor = OutputProcessor(runner, self._scheduler, self._speculator)
        self._pipeline = StepPipeline(runner, self._scheduler, self._speculator, self._output_processor)
        self._cache_version: int | None = None  # None forces a reset
        self._cache_token_limit: int | None = None  # at which the device's memory last ended a sequence

    @property
    def prefilled_token_count(self) -> int:
        return self._pipeline.prefilled_token_count

    @property
    def preemption_count(self) -> int:
        return self._scheduler.preemption_count

    @property
    def waiting_count(self) -> int:
        return len(self._new_sequences) + len(self._scheduler.waiting)

    @property
    def running_count(self) -> int:
        return len(self._scheduler.running)

    @property
    def allocated_page_and_slot_count(self) -> int:
        return self._scheduler.cache_manager.allocated_page_and_slot_count

    @property
    def context_length(self) -> int:
        return self.runner.context_length

    @property
    def usable_context_length(self) -> int:
        """The context length, or less if the device's memory has not sufficed for it."""
        return self._cache_token_limit or self.context_length

    @property
    def max_sequence_count(self) -> int:
        return self.runner.config.max_sequence_count

    @property
    def _has_requests(self) -> bool:
        return bool(self._scheduler.sequences or self._new_sequences)

    @synchronized
    def configure(self, config: EngineConfig) -> None:
        """Resize the caches for `config`. Unfinished requests are recomputed."""
        self._pipeline.drop_in_flight_steps()
        self.runner.configure(config)

    @synchronized
    def warm_up(self, sampling_params: SamplingParams | None = None, for_server: bool = False) -> None:
        """Load the weights, allocate the caches, and compile plans for a step of any size with `sampling_params`."""
        output = get_fused_output(sampling_params or SamplingParams())
        try:
            plan_policy.precompile_serving_plans(self.runner, output, for_server)
        except StepError as error:
            self.runner.plan_selector.clear_errors()
            raise error.cause from None
        self._speculator.precompile_plans(self.runner.prefill_chunk_size)

    @synchronized
    def wait_for_background_plans(self) -> None:
        self.runner.plan_selector.install_background_plans(wait=True)

    @synchronized
    def wait_for_saved_prefixes(self) -> None:
        """Wait until the prefix store, and its directory, hold every page that was offered to it."""
        if transfers := self.runner.page_transfers:
            transfers.finish_downloads()
            transfers.store.wait_for_files()

    def add_request(self, request: Request, listener: Callable[[RequestEvent], None]) -> RequestHandle:
        """Queue `request` without waiting for a running step. Raise UserError if it is invalid or too long."""
        request = self._validate_request(request)
        if len(request.prompt_token_ids) > self.context_length:
            raise UserError(
                f"the prompt has {len(request.prompt_token_ids):,} tokens, "
                f"but the context length is {self.context_length:,}"
            )
        return self._enqueue_sequence(self._create_sequence(request, listener))

    @synchronized
    def prepare_and_add_request(self, request: Request, listener: Callable[[RequestEvent], None]) -> RequestHandle:
        """Compile the required plans of `request`, grow the KV cache for it, and queue it."""
        request = self._validate_request(request)
        runner, prompt_length = self.runner, len(request.prompt_token_ids)
        expected_length = prompt_length + (request.max_tokens or TYPICAL_OUTPUT_TOKENS) - 1
        expected_length = max(prompt_length, min(expected_length, runner.context_length))
        runner.plan_selector.install_background_plans()
        sequence = self._create_sequence(request, listener)
        runner.choose_prefill_chunk_size(sequence.min_chunk_size)
        runner.reserve_context(expected_length)
        initial_version = runner.cache_version
        try:
            while not self._prepare_sequence(sequence, expected_length):
                runner.apply_memory_budget()
        except UserError:
            if runner.cache_version != initial_version:  # later requests must not need the KV cache of this one
                runner.reset_caches()
            raise
        if request.logits_output is None:
            self._speculator.precompile_plans(prompt_length)
        return self._enqueue_sequence(sequence)

    def _create_sequence(self, request: Request, listener: Callable[[RequestEvent], None]) -> SequenceState:
        runner = self.runner
        is_bidirectional = (
            bool(request.encoder_inputs) and runner.reads_images and runner.sizing.has_bidirectional_images
        )
        return SequenceState(RequestHandle(request, listener), self.context_length, is_bidirectional)

    def _prepare_sequence(self, sequence: SequenceState, expected_length: int) -> bool:
        """Return False if the memory limit or the caches' sizes changed, so that `sequence` must be prepared again."""
        runner = self.runner
        memory_limit, cache_version = runner.executable_cache.memory_limit, runner.cache_version
        try:
            plan_policy.precompile_sequence_plans(runner, sequence)
        except StepError as error:
            runner.plan_selector.clear_errors()
            is_new_limit = runner.executable_cache.memory_limit != memory_limit  # a failed allocation sets one
            if not (is_new_limit and isinstance(error.cause, MemoryLimitError)):
                raise error.cause from None
        if runner.executable_cache.memory_limit != memory_limit:
            return False
        # A step grows the cache only into free memory, of which a memory limit may leave none.
        runner.reserve_pages(sequence.prompt_length if memory_limit is None else expected_length)
        return runner.cache_version == cache_version

    def _validate_request(self, request: Request) -> Request:
        """Return `request`, with the limits of a prompt whose logits are all read, if they are."""
        if not len(self.runner.validate_token_ids(request.prompt_token_ids)):
            raise UserError("the prompt is empty")
        for token_id in request.logit_bias:
            if not 0 <= token_id < self.runner.logits_width:
                raise UserError(
                    f"logit_bias token id {token_id} is out of range for vocabulary size {self.runner.logits_width:,}"
                )
        request = self.runner.resolve_encoder_inputs(request)
        if request.logits_output is None and not request.prompt_logprobs:
            return request
        max_chunk_size = floor_power_of_two(MAX_LOGITS_BYTES // (4 * self.runner.logits_width))
        return replace(
            request, max_cached_length=0, max_chunk_size=min(request.max_chunk_size or max_chunk_size, max_chunk_size)
        )

    def _enqueue_sequence(self, sequence: SequenceState) -> RequestHandle:
        with self._has_work:
            if self.failure:
                raise DeviceError(str(self.failure))
            self._new_sequences.append(sequence)
            self._has_work.notify()
        return sequence.handle

    def get_computed_token_count(self, handle: RequestHandle) -> int:
        sequence = self._scheduler.sequences.get(handle)
        return sequence.computed_token_count if sequence else 0

    def run_loop(self) -> None:
        """Run steps whenever there are requests, until `close` is called or the engine fails."""
        while not self.failure:
            if not self.step():
                # An idle step finishes background work, which would otherwise delay the next request.
                transfers = self.runner.page_transfers
                is_busy = self.runner.plan_selector.has_pending_plans or (transfers and transfers.has_downloads)
                timeout = IDLE_POLL_SECONDS if is_busy else None
                with self._has_work:
                    self._has_work.wait_for(lambda: self._has_requests or self.failure, timeout)
        self.step()
        with suppress(DeviceError):
            self.wait_for_saved_prefixes()

    def close(self, failure: Exception | None = None) -> None:
        """End `run_loop`. The next step fails the unfinished requests."""
        with self._has_work:
            self.failure = self.failure or failure or DeviceError(SHUTDOWN_MESSAGE)
            self._has_work.notify()

    def step(self, priority: RequestHandle | None = None) -> bool:
        """Submit work or read outputs, for `priority` alone if it is batch-invariant. Return whether requests remain.

        An error that is not isolated fails every request and is kept in `failure`, since the device's state is unknown.
        After a KeyboardInterrupt the caches are dropped, and the unfinished requests are recomputed.
        """
        with RUNTIME_LOCK:
            try:
                if self.failure:
                    self._fail_all_requests(self.failure)
                else:
                    if transfers := self.runner.page_transfers:
                        (transfers.poll_downloads if self._has_requests else transfers.finish_downloads)()
                    self._update_requests()
                    self._advance_requests(priority)
            except CheckError as error:
                self._recover_from_check_error(error)
            except Exception as error:
                self._fail_all_requests(error)
            except BaseException:
                self._cache_version = None
                raise
            if self.on_step_end:
                self.on_step_end()
            return self._has_requests

    def _update_requests(self) -> None:
        """Pass new requests to the scheduler, and remove cancelled ones."""
        if self.runner.sizing.graph_context_length < self.context_length:
            sequences = (*self._scheduler.sequences.values(), *self._new_sequences.copy())
            length = max((len(sequence.token_ids) for sequence in sequences), default=0)
            if length > self.runner.sizing.graph_context_length:
                self.runner.reserve_context(length)
        if self._cache_version != self.runner.cache_version:
            self._reset_scheduler()
        while self._new_sequences:
            sequence = self._new_sequences[0]
            self._scheduler.add_sequence(sequence)  # before the `popleft`, so that a KeyboardInterrupt cannot lose it
            self._new_sequences.popleft()
            if sequence.min_chunk_size > self.runner.prefill_chunk_size:
                self.runner.choose_prefill_chunk_size(sequence.min_chunk_size)
                if self._cache_version != self.runner.cache_version:
                    self._reset_scheduler()
            if sequence.request.is_reproducible:
                plan_policy.pin_sequence_plans(self.runner, sequence)
            self._output_processor.check_prompt_end(sequence)
        for sequence in [sequence for handle, sequence in self._scheduler.sequences.items() if handle.is_cancelled]:
            self._output_processor.finish_sequence(sequence, "cancelled")
        if self._scheduler.waiting:
            self._end_oversized_sequences()

    def _end_oversized_sequences(self) -> None:
        """End the waiting sequences that the caches cannot hold, even alone."""
        cache_manager = self._scheduler.cache_manager
        for sequence in list(filterfalse(cache_manager.can_hold_encoder_outputs, self._scheduler.waiting)):
            message = "the device's memory cannot hold the encoder's outputs for this request"
            self._output_processor.end_sequence(sequence, FailedEvent(UserError(message)))
        chunk_size = self.runner.prefill_chunk_size
        for sequence in [sequence for sequence in self._scheduler.waiting if sequence.min_chunk_size > chunk_size]:
            message = (
                f"the {sequence.min_chunk_size:,} tokens of an image must share a step, "
                f"but under the memory limit a step holds {chunk_size:,}"
            )
            self._output_processor.end_sequence(sequence, FailedEvent(UserError(message)))
        max_token_count = cache_manager.max_token_count
        for sequence in [sequence for sequence in self._scheduler.waiting if len(sequence.token_ids) > max_token_count]:
            self._cache_token_limit = int(max_token_count)
            if len(sequence.token_ids) > sequence.prompt_length:
                self._output_processor.finish_sequence(sequence, "length")
            else:
                error = CacheFullError(sequence.prompt_length, self._cache_token_limit)
                self._output_processor.end_sequence(sequence, FailedEvent(error))

    def _reset_scheduler(self) -> None:
        """Drop the steps in flight and the contents of the caches, and requeue every unfinished sequence."""
        runner = self.runner
        self._pipeline.drop_in_flight_steps()
        self._speculator.clear_sequences()
        self._scheduler.reset(runner.create_cache_manager(), self.max_sequence_count, runner.prefill_chunk_size)
        self._cache_version = runner.cache_version

    def _advance_requests(self, priority_handle: RequestHandle | None) -> None:
        if not (priority_handle and priority_handle.request.is_batch_invariant):
            self._pipeline.advance(None)
        elif priority_sequence := self._scheduler.sequences.get(priority_handle):
            self._pipeline.advance(priority_sequence)

    def _recover_from_check_error(self, error: CheckError) -> None:
        """Drop the caches, which may hold invalid values, and recompute every sequence.

        A sequence that was alone in the step fails. Several are retried in separate steps, to find the cause.
        """
        if not self.runner.config.isolate_step_errors:
            self._fail_all_requests(error.cause)
            return
        for sequence in error.sequences:
            sequence.has_failed_check = True
        if len(error.sequences) == 1 and not error.sequences[0].is_finished:
            self._output_processor.end_sequence(error.sequences[0], FailedEvent(error.cause))
        self._reset_scheduler()

    def _fail_all_requests(self, error: Exception) -> None:
        with self._has_work:
            self.failure = error
        sequences = [*self._scheduler.sequences.values(), *self._new_sequences]
        self._scheduler.sequences.clear()
        self._new_sequences.clear()
        self._pipeline.drop_in_flight_steps()
        self._scheduler.reset(KVCacheManager(), 0, 0)
        for sequence in sequences:
            sequence.handle.listener(FailedEvent(error))
