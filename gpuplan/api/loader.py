"""`load`: creates a model from a source and the user's options."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from executors.locking import RUNTIME_LOCK
from gpuplan.api.drafting import validate_draft_vocabulary
from gpuplan.api.model import CACHE_FORMATS, Model
from gpuplan.runtime import quantization
from gpuplan.runtime.devices import Device
from gpuplan.runtime.executable_cache import ExecutableCache
from gpuplan.runtime.memory_budget import get_buffer_budget
from gpuplan.runtime.model_source import ModelSource, get_model_name, read_model_source
from gpuplan.runtime.pipeline_parallel import PipelineParallelCache
from gpuplan.support.byte_sizes import parse_bytes
from gpuplan.support.console import log_message
from gpuplan.support.per_device import parse_per_device_values
from planner.compiler import CompileOptions
from planner.partitioning.pipeline_parallel import MAX_PIPELINE_DEVICES
from planner.search.hints import Hint, parse_hint
from planner.search.saved_plans import read_saved_plan
from specs.binding.adapters import apply_adapter
from specs.checkpoints.adapters import open_adapter
from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.draft_head import HEAD_FILE_PREFIX
from specs.checkpoints.loader import open_checkpoint
from specs.parser.syntax_tree import Spec
from specs.support.errors import SpecError, UserError


def load(
    source: str | Path,
    spec: str | Path | None = None,
    device: Device | str | int | Sequence[Device | str | int | None] | None = None,
    precision: str = "auto",
    memory_limit: int | str | Sequence[int | str | None] | None = None,
    *,
    context: int | None = None,
    hints: Sequence[str] = (),
    plan: str | Path | None = None,
    quantize: str | None = None,
    cache_type: str = "auto",
    speculate: str = "auto",
    draft: str | Path | None = None,
    lora: str | Path | None = None,
    params: Mapping[str, Any] | None = None,
) -> Model:
    """Open a GGUF file, a Hugging Face directory, a hub id or a spec file. Weights load when they are first used."""
    if precision not in ("auto", "exact"):
        raise UserError(f"precision must be auto or exact, got {precision!r}")
    if cache_type not in CACHE_FORMATS:
        raise UserError(f"cache_type must be {' or '.join(CACHE_FORMATS)}, got {cache_type!r}")
    if quantize is not None and str(quantize).lower() not in quantization.QUANTIZATION_FORMATS:
        raise UserError(f"quantize must be {' or '.join(quantization.QUANTIZATION_FORMATS)}, got {quantize!r}")
    if speculate not in ("auto", "off"):
        raise UserError(f"speculate must be auto or off, got {speculate!r}")
    if draft is not None and speculate == "off":
        raise UserError("--draft cannot be combined with --speculate off")
    adapter = None if lora is None else open_adapter(lora)
    parsed_spec, checkpoint = read_model_source(source, spec, params)
    draft_model = head_file = None
    if draft is not None:
        if not parsed_spec.is_language_model:
            raise UserError(f"--draft applies only to language models, and {get_model_name(source)} is not one")
        if get_model_name(draft).startswith(HEAD_FILE_PREFIX):
            head_file = open_checkpoint(draft)
        else:
            draft_model = load(
                draft, None, device, precision, quantize=quantize, cache_type=cache_type, speculate="off"
            )
    with RUNTIME_LOCK:
        all_hints = [*_parse_spec_hints(parsed_spec), *map(parse_hint, [hints] if isinstance(hints, str) else hints)]
        saved_plan = read_saved_plan(Path(plan).expanduser()) if plan else None
        options = CompileOptions(
            precision="exact" if precision == "exact" else "auto",
            hints=tuple(dict.fromkeys([*all_hints, *(saved_plan.hints if saved_plan else ())])),
            saved_plan=saved_plan,
        )
        cache = _create_executable_cache(
            parse_per_device_values(device), parse_per_device_values(memory_limit), options
        )
        create_model = partial(
            Model, get_model_name(source), executable_cache=cache, context_length=context, cache_type=cache_type
        )
        if quantize or adapter:
            if checkpoint is None:
                raise UserError(
                    f"{get_model_name(source)} has no weights to {'quantize' if quantize else 'adapt'}; "
                    "pass a checkpoint, and the spec with --spec"
                )
            if quantize:
                parsed_spec, checkpoint = _quantize_weights(create_model(parsed_spec, checkpoint), checkpoint, quantize)
            if adapter:
                # The base model's errors come first, since an adapter can supply a tensor that it lacks.
                ModelSource(parsed_spec, checkpoint).validate_spec(None, None)
                checkpoint = apply_adapter(parsed_spec, checkpoint, adapter)
        model = create_model(
            parsed_spec,
            checkpoint,
            speculate=speculate == "auto",
            draft=draft_model.runner if draft_model else head_file,
        )
        if draft_model and draft_model.checkpoint and checkpoint:
            validate_draft_vocabulary(model.tokenizer, draft_model.tokenizer)
        return model


def _quantize_weights(model: Model, checkpoint: Checkpoint, format_name: str) -> tuple[Spec, Checkpoint]:
    spec, quantized_checkpoint = quantization.quantize_model(
        model.spec, checkpoint, model.create_workload().graph, format_name.upper()
    )
    if quantized_checkpoint.tensors == checkpoint.tensors:
        log_message(f"{model.name} has no float matrix with a row length divisible by 32, so nothing is quantized.")
    return spec, quantized_checkpoint


def _parse_spec_hints(spec: Spec) -> list[Hint]:
    try:
        return [parse_hint(text) for text in spec.hints]
    except UserError as error:
        raise SpecError(str(error), spec.section_locations["hints"]) from None


def _create_executable_cache(devices: list[Any], memory_limits: list[Any], options: CompileOptions) -> ExecutableCache:
    """Return the executable cache for `devices`. A single entry in `memory_limits` applies to every device.

    If `devices` is `[None]`, the device count is `len(memory_limits)`, so that `explain` can plan for several profiles.
    """
    device_count = len(memory_limits) if devices == [None] else len(devices)
    if len(memory_limits) not in (1, device_count):
        raise UserError(
            f"expected one memory limit, or one for each of the {device_count} devices (4GB,1.5GB), "
            f"got {len(memory_limits)}"
        )
    if not 0 < device_count <= MAX_PIPELINE_DEVICES:
        raise UserError(f"the device count must be from 1 to {MAX_PIPELINE_DEVICES}, got {device_count}")
    memory_limits = memory_limits * (device_count // len(memory_limits))
    budgets = [
        None if limit is None else get_buffer_budget(parse_bytes(limit, "memory limit")) for limit in memory_limits
    ]
    if device_count == 1:
        return ExecutableCache(devices[0], options, budgets[0])
    return PipelineParallelCache(devices * (device_count // len(devices)), options, budgets)
