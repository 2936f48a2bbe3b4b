"""The `explain`, `tune` and `check` commands."""

import json
import math
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from gpuplan.cli import options
from gpuplan.cli.model_options import SPECULATION_OPTIONS, ModelOptions, add_model_options
from gpuplan.support.console import log_message
from specs.support.errors import UserError


class ReportFormat(StrEnum):
    text = "text"
    json = "json"
    html = "html"
    dot = "dot"
    trace = "trace"


@add_model_options("draft")
def explain(
    model_options: ModelOptions,
    tokens: options.TokensOption = None,
    depth: options.DepthOption = 0,
    sequences: options.SequencesOption = 1,
    dim: options.DimsOption = None,
    encoder: options.EncoderOption = False,
    analyze: Annotated[bool, Option("--analyze", help="Run the plan, and time each step on the device.")] = False,
    why: Annotated[bool, Option("--why", help="Show alternatives, rejected configs and applied rules.")] = False,
    profile: Annotated[
        str | None, Option(metavar="NAME|FILE", help="Plan for h100, llvmpipe or a saved profile; A,B for two.")
    ] = None,
    report_format: Annotated[
        ReportFormat, Option("--format", help="trace is a timeline for Perfetto.")
    ] = ReportFormat.text,
    wgsl: Annotated[int | None, Option(metavar="STEP", help="Print that step's shader instead.")] = None,
    save: Annotated[Path | None, Option(metavar="FILE", help="Write the plan's choices, for --plan.")] = None,
) -> None:
    """Show the plan: its kernels, their estimated costs, and why they were selected."""
    memory_limit, dims = model_options.memory_limit or "", options.parse_dims(dim)
    if profile and "," in profile and not (model_options.device or "," in memory_limit):
        model_options = replace(
            model_options, memory_limit=",".join([memory_limit] * len(profile.split(",")))
        )  # one per device
    model = model_options.load_model(dims, needs_device=analyze or not profile)
    from gpuplan.diagnostics.verification_costs import estimate_verification_costs, format_verification_costs
    from planner.explain.report import Report

    report = model.explain(
        tokens, depth, sequences=sequences, dims=dims, encoder=encoder, analyze=analyze, why=why, profile=profile
    )
    if (wgsl is not None or save) and not isinstance(report, Report):
        raise UserError("--wgsl and --save require a single device; select one with --device")
    estimates = None
    is_decode_step = model.spec.is_language_model and tokens in (None, sequences) and not (dims or encoder)
    if is_decode_step and isinstance(report, Report) and model.runner.sizing.can_speculate:
        plan = report.plan
        estimates = estimate_verification_costs(model.runner, plan.profile, sequences, depth, plan.estimated_us)
    if wgsl is not None:
        assert isinstance(report, Report)
        if not 1 <= wgsl <= len(report.rows):
            raise UserError(f"--wgsl must be a step number from 1 to {len(report.rows)}, got {wgsl}")
        print(report.rows[wgsl - 1].kernel.source, end="")
    elif report_format == ReportFormat.json:
        fields = {"verification": [estimate._asdict() for estimate in estimates]} if estimates else {}
        print(json.dumps({**report.as_dict(), **fields}, indent=2))
    else:
        print(report.render(report_format.value), flush=True)
        for line in format_verification_costs(estimates) if estimates and report_format == ReportFormat.text else ():
            print(line, flush=True)
    if save and isinstance(report, Report):
        report.save(save)


@add_model_options("memory_limit", "plan", *SPECULATION_OPTIONS)
def tune(
    model_options: ModelOptions,
    tokens: options.TokensOption = None,
    depth: options.DepthOption = 0,
    sequences: options.SequencesOption = 1,
    dim: options.DimsOption = None,
    encoder: options.EncoderOption = False,
    budget: Annotated[float, Option(metavar="SECONDS", min=0, help="Time budget for benchmarking candidates.")] = 30,
    exhaustive: Annotated[bool, Option("--exhaustive", help="Time every candidate, ignoring --budget.")] = False,
) -> None:
    """Benchmark the best candidate kernels, and store the timings for later plans."""
    model = model_options.load_model(dims := options.parse_dims(dim))
    from specs.support.formatting import format_duration

    log_message("Timing every candidate." if exhaustive else f"Timing candidates for about {budget:g} s.")
    budget_seconds = math.inf if exhaustive else budget
    result = model.tune(tokens, depth, sequences=sequences, dims=dims, encoder=encoder, seconds=budget_seconds)
    print(f"  Timed    {result.timed_count:,} kernels{', which is all' if result.is_exhaustive else ''}")
    print(f"  Untuned  {format_duration(result.untuned_us)}")
    print(f"  Tuned    {format_duration(result.tuned_us)}")
    print(f"  Regret   {result.untuned_us / (result.tuned_us or 1) - bool(result.tuned_us):.1%} for the untuned choice")


@add_model_options("memory_limit", *SPECULATION_OPTIONS)
def check(
    model_options: ModelOptions,
    prompt: Annotated[
        str | None, Option("--prompt", "-p", help="The text to check on; by default random tokens.")
    ] = None,
    tokens: options.TokensOption = None,
    dim: options.DimsOption = None,
    encoder: options.EncoderOption = False,
    inputs: options.InputsOption = None,
    dump: Annotated[list[str] | None, Option(metavar="NAME", help="A named value to write to --output.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A .npz or .npy file for --dump.")] = None,
) -> None:
    """Compare the plan with the NumPy reference, and report the first value that diverges."""
    from gpuplan.inputs import array_files

    if bool(dump) != bool(output):
        raise UserError("--dump NAME and --output FILE must be used together")
    if output:
        array_files.validate_output_path(output)
    dims, input_arrays = options.parse_dims(dim), array_files.read_inputs(inputs or [])
    model = model_options.load_model(None if input_arrays else dims, input_arrays or None)
    from gpuplan.api import check_workloads, plan_check

    workload = check_workloads.create_check_workload(model, prompt, tokens, dims, input_arrays, encoder)
    if dump and output:
        array_files.write_outputs(output, check_workloads.dump_values(model, workload, dump))
        log_message(f"Wrote {', '.join(dump)} to {output}")
        return
    result = plan_check.check_plan(model, workload)
    print(result)
    if result.mismatch:
        raise Exit(1)
