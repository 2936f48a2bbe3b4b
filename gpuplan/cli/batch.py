"""The `batch` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from gpuplan.cli.model_options import ModelOptions, add_model_options
from gpuplan.cli.options import RepeatPenaltyOption
from gpuplan.support.console import log_message
from specs.support.errors import UserError


@add_model_options("plan")
def batch(
    model_options: ModelOptions,
    requests_path: Annotated[Path, Option("--input", help="JSON Lines: a prompt, messages, or text to embed.")],
    output_path: Annotated[Path, Option("--output", "-o", help="One row per request. Rerun the command to resume.")],
    max_tokens: Annotated[int | None, Option("-n", help="Default max_tokens of a request.")] = None,
    temperature: Annotated[float | None, Option("--temp", help="Default temperature of a request.")] = None,
    repeat_penalty: RepeatPenaltyOption = None,
    seed: Annotated[int, Option("--seed", help="Base seed: request n defaults to this plus n.")] = 0,
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template to prompts.")] = False,
    max_sequence_count: Annotated[
        int, Option("--parallel", min=1, help="Maximum concurrent sequences per device.")
    ] = 16,
    ray_address: Annotated[str | None, Option("--ray", metavar="ADDRESS|local", help="Run on a Ray cluster.")] = None,
    worker_count: Annotated[int | None, Option("--workers", min=1, help="Ray workers. By default one per GPU.")] = None,
) -> None:
    """Generate or embed for each line of a file."""
    from gpuplan.offline.job import BatchConfig, run_in_process, run_offline_batch
    from gpuplan.offline.ray_cluster import run_on_ray
    from gpuplan.offline.worker import RequestDefaults

    if worker_count and not ray_address:
        raise UserError("--workers requires --ray; add --ray local")
    load_arguments = model_options.to_load_arguments()
    for name in ("source", "spec", "draft", "lora"):
        # Workers have another working directory. Do not resolve symlinks: the hub cache's targets have other names.
        if name in load_arguments and Path(load_arguments[name]).exists():
            load_arguments[name] = str(Path(load_arguments[name]).absolute())
    defaults = RequestDefaults(max_tokens, temperature, seed, raw, repeat_penalty=repeat_penalty)
    config = BatchConfig(load_arguments, defaults, max_sequence_count)
    previous_count, written_count, error_count, first_error = run_offline_batch(
        config,
        requests_path,
        output_path,
        partial(run_on_ray, ray_address, worker_count) if ray_address else run_in_process,
    )
    log_message(
        f"Wrote {written_count:,} row{'s' * (written_count != 1)} to {output_path}"
        + f", after {previous_count:,} from a previous run" * bool(previous_count)
        + f"; {error_count:,} of them contain an error" * bool(error_count)
    )
    if first_error:
        log_message(f"First error, at line {first_error['line']:,}: {first_error['error']}")
