"""Builds the graph and the inputs that `check` runs, and dumps named values of that graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from executors.interface import Array
from executors.runtime.executable import Executable
from executors.verification.reference_evaluation import evaluate_streaming
from gpuplan.api.model import Model
from gpuplan.diagnostics.workload import Workload, create_array_workload
from gpuplan.engine.cache.sizing import create_standalone_chunk
from gpuplan.inputs import arrays
from gpuplan.runtime.buckets import get_kv_length_bucket
from planner import compiler
from specs.binding.binder import infer_sizes
from specs.ir.batch_metadata import PREFILL_CHUNK_SIZE
from specs.ir.graph import NUMPY_DTYPES, Graph
from specs.support.errors import UserError, suggest_name
from specs.support.formatting import format_count

DEFAULT_TOKEN_COUNT = 16  # enough rows to select prefill kernels


def create_check_workload(
    model: Model,
    prompt: str | None = None,
    tokens: int | None = None,
    dims: Mapping[str, int] | None = None,
    inputs: Mapping[str, Array] | None = None,
    encoder: bool = False,
) -> Workload:
    """Return the workload to check. Missing inputs get seeded random values."""
    if encoder:
        if prompt is not None or inputs:
            raise UserError("--encoder runs on random values, so it takes no prompt and no --input; use --dim NAME=N")
        return model.create_workload(tokens, dims=dims, encoder=True)
    if model.spec.is_language_model:
        if dims:
            raise UserError(f"--dim is not supported for a language model, got {dict(dims)}; use --tokens")
        token_ids = _select_token_ids(model, prompt, tokens, inputs or {})
        row_count = model.runner.get_padded_batch_shape(len(token_ids), 1).token_count
        return _create_prefill_workload(model, token_ids, row_count)
    if prompt is not None:
        raise UserError(f"{model.name} is not a language model, so it takes --input NAME=FILE and no prompt")
    if not inputs:
        return model.create_workload(tokens, dims=dims)
    if dims or tokens is not None:
        raise UserError("--dim and --tokens cannot be combined with --input, whose shapes determine the sizes")
    converted_inputs = arrays.convert_inputs(model.spec, inputs)
    shapes = {name: array.shape for name, array in converted_inputs.items()}
    workload = create_array_workload(model.name, model.spec, model.checkpoint, infer_sizes(model.spec, shapes))
    arrays.validate_input_shapes(workload.graph, shapes)
    return workload._replace(fixed_inputs=converted_inputs)


def _select_token_ids(model: Model, prompt: str | None, token_count: int | None, inputs: Mapping[str, Array]) -> Array:
    """Return the token ids of `prompt` or `inputs`, truncated to `token_count`, or random ids if neither is given."""
    runner = model.runner
    if token_count is not None and token_count < 1:
        raise UserError(f"--tokens must be at least 1, got {token_count}")
    if inputs and (prompt is not None or set(inputs) != {"tokens"}):
        raise UserError(
            f"a language model takes a prompt (-p TEXT) or only the input `tokens`, got inputs {list(inputs)}"
        )
    if prompt is None and not inputs:
        token_count = token_count or min(DEFAULT_TOKEN_COUNT, runner.context_length)
        runner.get_required_context_length(token_count)  # rejects a count that is too large to allocate
        return np.random.default_rng(0).integers(0, runner.vocab_size, token_count)
    unchecked_ids: Any = inputs["tokens"] if prompt is None else model.tokenizer.encode_prompt(prompt)
    token_ids = runner.validate_token_ids(unchecked_ids)
    if not token_ids.size:
        raise UserError("the prompt is empty")
    return token_ids[: token_count or PREFILL_CHUNK_SIZE]


def _create_prefill_workload(model: Model, token_ids: Array, row_count: int) -> Workload:
    """Return the workload of a sequence's first prefill step, on `token_ids` padded to `row_count` rows."""
    runner, token_count = model.runner, len(token_ids)
    batch = runner.sizing.get_batch_shape(row_count, 1, runner.get_required_context_length(token_count))
    fixed_inputs = {
        "tokens": np.pad(token_ids.astype(np.int32), (0, row_count - token_count)),
        "batch": batch.pack_metadata([create_standalone_chunk(batch, 0, 0, token_count)]),
    }
    title = f"{model.name}: {format_count(token_count, 'token')}"
    graph = runner.build_graph(batch, include_sampler=False)
    return Workload(title, graph, get_kv_length_bucket(0), token_count, fixed_inputs)


def compile_for_check(model: Model, graph: Graph, kv_length: int) -> Executable:
    """Return an executable of the plan that `run` would choose, with its own state."""
    cache = model.executable_cache
    options = replace(cache.options, kv_length=kv_length)
    plan = cache.require_device("check").compile_plan(lambda profile: compiler.compile_graph(graph, profile, options))
    return cache.create_isolated_executable(plan)


def dump_values(model: Model, workload: Workload, names: Sequence[str]) -> dict[str, Array]:
    """Return the values `names`, computed as outputs of a separate plan, since fusion may not materialize them."""
    if workload.token_count and model.runner.has_cross_attention:
        raise UserError("--dump needs --encoder for an encoder-decoder, since `check` runs the decoder without it")
    if token_count := workload.token_count:  # without the padding rows
        workload = _create_prefill_workload(model, workload.fixed_inputs["tokens"][:token_count], token_count)
    nodes = {**workload.graph.named_values, **workload.graph.outputs}
    for name in names:
        if name not in nodes:
            raise UserError(f"the spec has no array named '{name}'.{suggest_name(name, nodes)}")
    graph = replace(workload.graph, outputs={name: nodes[name] for name in names}, state_updates={})
    if model.executable_cache.device:
        return compile_for_check(model, graph, workload.kv_length).submit(workload.generate_inputs()).result()
    values = evaluate_streaming(graph.roots, workload.generate_inputs(), "float32")
    return {
        name: np.array(value, NUMPY_DTYPES[node.dtype])
        for (name, node), value in zip(graph.outputs.items(), values, strict=True)
    }
