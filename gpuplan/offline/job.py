"""Runs a file of requests, resuming after the rows of a previous run."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from gpuplan.api.loader import load
from gpuplan.offline.fingerprint import compute_model_digests, compute_request_digests
from gpuplan.offline.requests import RequestLine, ResultRow, read_request_lines
from gpuplan.offline.results import OUTPUT_CONFLICT_SUGGESTION, open_results, read_recorded_settings
from gpuplan.offline.worker import BatchWorker, RequestDefaults
from gpuplan.support.console import show_count_progress, show_status
from specs.ir.sampling import SamplingParams
from specs.support.errors import UserError

FILTER_FIELDS = ("top_k", "top_p", "min_p")


class BatchConfig(NamedTuple):
    """The configuration from which a process creates its `BatchWorker`."""

    load_arguments: Mapping[str, Any]  # the arguments of `load`
    defaults: RequestDefaults
    max_sequence_count: int

    def create_worker(self, **overrides: Any) -> BatchWorker:
        return BatchWorker(load(**{**self.load_arguments, **overrides}), self.defaults, self.max_sequence_count)


class BatchSummary(NamedTuple):
    previous_row_count: int
    written_row_count: int
    error_count: int  # among the written rows
    first_error: ResultRow | None


BatchBackend = Callable[[BatchConfig, Iterable[RequestLine]], Generator[ResultRow, None, None]]


def run_in_process(config: BatchConfig, lines: Iterable[RequestLine]) -> Generator[ResultRow, None, None]:
    yield from config.create_worker().process_requests(lines)


def run_offline_batch(
    config: BatchConfig, requests_path: Path, output_path: Path, backend: BatchBackend = run_in_process
) -> BatchSummary:
    """Process the requests in `requests_path` that have no row in `output_path` yet, and append their rows."""
    if requests_path.exists() and not requests_path.is_file():
        raise UserError(
            f"{requests_path} is not a regular file; --input is read more than once, so it cannot be a pipe"
        )
    request_count = sum(1 for _ in read_request_lines(requests_path))
    model = load(**config.load_arguments)
    # A job recorded without these fields predates per-model sampling defaults, and must resume with the old ones.
    recorded_settings = read_recorded_settings(output_path)
    is_legacy = recorded_settings is not None and recorded_settings.keys().isdisjoint(FILTER_FIELDS)
    base_sampling = SamplingParams() if is_legacy else model.default_sampling
    if recorded_settings is not None and "repeat_penalty" not in recorded_settings:
        base_sampling = base_sampling.override(repeat_penalty=1)
    defaults = config.defaults.resolve_sampling(base_sampling)
    omitted_names = {*FILTER_FIELDS} if is_legacy else set()
    if defaults.repeat_penalty == 1:
        omitted_names.add("repeat_penalty")
    config = config._replace(defaults=defaults)
    with show_status("Hashing the job's files"):
        fingerprint = {
            **compute_request_digests(requests_path),
            **compute_model_digests(model, config.load_arguments),
            "settings": {
                **{name: value for name, value in defaults._asdict().items() if name not in omitted_names},
                **{name: config.load_arguments.get(name) for name in ("precision", "context", "cache_type")},
            },
        }
    del model  # each worker loads the model itself
    written_count, error_count, first_error = 0, 0, None
    with open_results(output_path, fingerprint) as results:
        lines = read_request_lines(requests_path)
        if (
            max((line.line_number for line in islice(lines, results.previous_row_count)), default=0)
            != results.last_line_number
        ):
            raise UserError(f"{output_path} was changed after it was written; {OUTPUT_CONFLICT_SUGGESTION}")
        if results.previous_row_count < request_count:
            with (
                show_count_progress("Requests", results.previous_row_count, request_count) as advance_progress,
                closing(backend(config, lines)) as rows,
            ):
                for row in rows:
                    results.append_row(row)
                    written_count, error_count = written_count + 1, error_count + ("error" in row)
                    first_error = first_error or (row if error_count else None)
                    advance_progress(1)
    return BatchSummary(results.previous_row_count, written_count, error_count, first_error)
