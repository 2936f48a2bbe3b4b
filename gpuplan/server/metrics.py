"""The server's metrics, in Prometheus' text format. Only the event loop updates them."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from gpuplan.server.generation_response import SubmittedRequest

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BUCKET_SECONDS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)
DESCRIPTIONS = {
    "running": "Sequences that are running.",
    "waiting": "Sequences in the queue.",
    "held": "KV pages and state slots that sequences hold.",
    "preemptions_total": "Sequences that were preempted, and are prefilled again.",
    "prefilled_tokens_total": "Prompt tokens that were computed, recomputation included.",
    "prompt_tokens_total": "Prompt tokens of ended requests.",
    "cached_tokens_total": "Prompt tokens that needed no prefill.",
    "output_tokens_total": "Generated tokens.",
    "reasoning_tokens_total": "Generated tokens that were reasoning.",
    "drafted_tokens_total": "Speculative tokens that were verified.",
    "accepted_tokens_total": "Speculative tokens that were correct.",
    "choices_total": "Ended choices.",
    "rejected_requests_total": "Requests that got an error status before they were queued.",
    "time_to_first_token_seconds": "Time from a request's arrival to its first token.",
    "request_duration_seconds": "Time from a request's arrival to the end of its response.",
}


class Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(BUCKET_SECONDS) + 1)
        self._total_seconds = 0.0

    def record_duration(self, seconds: float) -> None:
        self._counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self._total_seconds += seconds

    def list_samples(self) -> dict[str, float]:
        buckets = zip((*BUCKET_SECONDS, "+Inf"), accumulate(self._counts), strict=True)
        totals = {"_sum": self._total_seconds, "_count": sum(self._counts)}
        return {**{f'_bucket{{le="{bound}"}}': count for bound, count in buckets}, **totals}


class Metrics:
    def __init__(self) -> None:
        self._token_counts = Counter(
            dict.fromkeys(("prompt", "cached", "output", "reasoning", "drafted", "accepted"), 0)
        )
        self._finish_reasons = Counter[str]()
        self._error_statuses = Counter[int]()
        self._first_token_times, self._durations = Histogram(), Histogram()

    def record_input_tokens(self, token_count: int) -> None:
        self._token_counts["prompt"] += token_count

    def record_rejection(self, status: int) -> None:
        self._error_statuses[status] += 1

    def record_generation(self, arrival_time: float, request: SubmittedRequest) -> None:
        for name, token_count in request.compute_usage()._asdict().items():
            self._token_counts[name.removesuffix("_token_count")] += token_count
        for choice in request.choices:
            self._finish_reasons["error" if choice.error else choice.finish_reason or "cancelled"] += 1
        if token_times := [choice.first_token_time for choice in request.choices if choice.first_token_time]:
            self._first_token_times.record_duration(min(token_times) - arrival_time)
        self._durations.record_duration(time.monotonic() - arrival_time)

    def format_text(self, service_values: Mapping[str, int]) -> str:
        """Return these metrics and `service_values`, in which a name that ends in `_total` is a counter."""
        samples: dict[str, Mapping[str, float]] = {
            **{name: {"": value} for name, value in service_values.items()},
            **{f"{name}_tokens_total": {"": count} for name, count in self._token_counts.items()},
            "choices_total": {f'{{finish_reason="{reason}"}}': count for reason, count in self._finish_reasons.items()},
            "rejected_requests_total": {
                f'{{status="{status}"}}': count for status, count in self._error_statuses.items()
            },
            "time_to_first_token_seconds": self._first_token_times.list_samples(),
            "request_duration_seconds": self._durations.list_samples(),
        }
        return "".join(line for name in samples for line in _format_metric(name, samples[name]))


def _format_metric(name: str, samples: Mapping[str, float]) -> Iterator[str]:
    metric_type = "counter" if name.endswith("_total") else "histogram" if name.endswith("_seconds") else "gauge"
    yield f"# HELP gpuplan_{name} {DESCRIPTIONS[name]}\n# TYPE gpuplan_{name} {metric_type}\n"
    for suffix, value in samples.items():
        yield f"gpuplan_{name}{suffix} {value}\n"
