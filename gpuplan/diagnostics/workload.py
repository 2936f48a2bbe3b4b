"""One graph of a model at chosen sizes, for `explain`, `tune` and `check`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from executors.interface import Array
from gpuplan.engine.cache.sizing import create_standalone_chunk
from gpuplan.engine.config import validate_sequence_count
from gpuplan.engine.encoder_runner import EncoderRunner
from gpuplan.engine.model_runner import ModelRunner
from gpuplan.runtime.buckets import get_kv_length_bucket
from gpuplan.runtime.model_source import DEFAULT_DIM_SIZE, ModelSource
from specs.binding.binder import bind_spec, read_param
from specs.builtins.encoder_cache import SLOTS_INPUT
from specs.checkpoints.checkpoint import Checkpoint
from specs.ir.graph import Graph, find_index_bounds
from specs.ir.opcodes import Op
from specs.ir.sampling import SamplingParams
from specs.parser.syntax_tree import Spec
from specs.support.errors import UserError

DEFAULT_INTEGER_BOUND = 10  # exclusive, of a random integer input that indexes nothing


class Workload(NamedTuple):
    title: str
    graph: Graph
    kv_length: int
    token_count: int | None
    fixed_inputs: Mapping[str, Array]  # the inputs whose values determine the amount of work

    def generate_inputs(self) -> dict[str, Array]:
        """Return `fixed_inputs`, and seeded random values for the other inputs."""
        rng, index_bounds = np.random.default_rng(0), find_index_bounds(self.graph)
        inputs: dict[str, Array] = {}
        for name, node in self.graph.inputs.items():
            if node.dtype == "f32":
                inputs[name] = rng.standard_normal(node.shape, np.float32)
            elif node.dtype == "bool":
                inputs[name] = rng.integers(0, 2, node.shape, np.int32).astype(np.bool_)
            else:
                inputs[name] = rng.integers(0, index_bounds.get(name, DEFAULT_INTEGER_BOUND), node.shape, np.int32)
        return {**inputs, **self.fixed_inputs}


def create_step_workload(
    model_name: str,
    runner: ModelRunner,
    token_count: int | None,
    kv_length: int,
    sequence_count: int,
    include_sampler: bool = True,
) -> Workload:
    """Return one step of a language model, with `token_count` tokens in total over its sequences."""
    token_count = sequence_count if token_count is None else token_count
    if sequence_count < 1 or token_count < sequence_count or kv_length < 0:
        raise UserError(
            "expected sequences >= 1, tokens >= sequences and depth >= 0, "
            f"got sequences={sequence_count}, tokens={token_count}, depth={kv_length}"
        )
    validate_sequence_count(sequence_count)
    chunk_sizes = [len(range(index, token_count, sequence_count)) for index in range(sequence_count)]
    context_length = runner.get_required_context_length(kv_length + chunk_sizes[0])
    # The plan for this KV length is its bucket's, so it is estimated and timed at the bucket's length.
    kv_length_bucket = get_kv_length_bucket(kv_length)
    start = min(kv_length_bucket, context_length - chunk_sizes[0])
    if sequence_count > 1:  # a whole initial context for each sequence could take tens of gigabytes
        context_length = max(start, kv_length) + chunk_sizes[0]
    batch = runner.sizing.get_batch_shape(token_count, sequence_count, context_length)
    chunks = [create_standalone_chunk(batch, index, start, size) for index, size in enumerate(chunk_sizes)]
    fixed_inputs = {
        "batch": batch.pack_metadata(chunks),
        "settings": np.array([SamplingParams().to_settings_row()] * sequence_count, np.float32),
    }
    sequences_text = f" of {sequence_count} sequences" if sequence_count > 1 else ""
    title = f"{model_name}: {token_count} token{'s' * (token_count > 1)}{sequences_text} at depth {start}"
    return Workload(title, runner.build_graph(batch, include_sampler), kv_length_bucket, token_count, fixed_inputs)


def create_encoder_workload(
    model_name: str, encoder: EncoderRunner, checkpoint: Checkpoint | None, dims: Mapping[str, int]
) -> Workload:
    """Return one run of a language model's encoder, with the writes of its caches."""
    max_token_count = read_param(encoder.spec, checkpoint, "max_image_tokens")
    if type(max_token_count) is int:  # a vision tower's first size counts an image's tokens
        dims = {**dict.fromkeys(encoder.spec.size_names[:1], min(max_token_count, DEFAULT_DIM_SIZE)), **dims}
    sizes = ModelSource(encoder.spec, checkpoint).resolve_sizes(dims)
    graph = encoder.build_standalone_graph(sizes)
    slots = np.arange(graph.inputs[SLOTS_INPUT].size, dtype=np.int32)
    return Workload(_format_title(f"{model_name}, encoder", sizes), graph, 0, None, {SLOTS_INPUT: slots})


def create_array_workload(
    model_name: str, spec: Spec, checkpoint: Checkpoint | None, dims: Mapping[str, int]
) -> Workload:
    sizes = ModelSource(spec, checkpoint).resolve_sizes(dims)
    graph = bind_spec(spec, checkpoint, sizes)
    fixed_inputs = _create_segment_offsets(graph)
    if spec.takes_text_batches and (shape := graph.inputs["tokens"].shape):
        fixed_inputs["lengths"] = np.full(graph.inputs["lengths"].shape, shape[-1], np.int32)
    return Workload(_format_title(model_name, sizes), graph, 0, None, fixed_inputs)


def _create_segment_offsets(graph: Graph) -> dict[str, Array]:
    """Return equal segments for each input that holds the offsets of `segment_reduce`, as random ones are invalid."""
    inputs = {}
    for node in graph.list_nodes():
        if node.op is Op.SEGMENT_REDUCE and node.args[0].op is Op.CHECK:
            offsets, length = node.args[0].args[0], node.args[-1].shape[-1]
            if offsets.op is Op.INPUT:
                inputs[offsets.name] = np.linspace(0, length, offsets.size).astype(np.int32)
    return inputs


def _format_title(model_name: str, sizes: Mapping[str, int]) -> str:
    sizes_text = ", ".join(f"{size_name}={length}" for size_name, length in sizes.items())
    return f"{model_name}: {sizes_text}" if sizes else model_name
