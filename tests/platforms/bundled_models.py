"""Loads a full-size model of every bundled spec, for planning only."""

import math
from fnmatch import fnmatchcase
from functools import partialmethod
from pathlib import Path
from unittest import mock

import gguf
import yaml
from gguf import GGMLQuantizationType as Type

import gpuplan
from benchmarks import synthetic
from benchmarks.support import encoder_checkpoints, workloads
from gpuplan.runtime.model_source import ModelSource
from specs.binding.weight_resolution import CheckpointResolver
from specs.checkpoints.checkpoint import Checkpoint, CheckpointTensor
from specs.ir.attributes import WeightAttributes
from specs.ir.graph import create_node
from specs.ir.opcodes import Op
from specs.parser.spec_parser import read_spec
from specs.parser.syntax_tree import MODEL_SPECS_DIRECTORY

MODEL_CONFIGS = yaml.safe_load(Path(__file__).with_name("model_configs.yaml").read_text())
COMMON_CONFIG = {
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "preprocessor": {"image_mean": 0.5, "image_std": 0.5},
    **dict.fromkeys(("rms_norm_eps", "norm_eps", "layer_norm_epsilon"), 1e-5),
}
MIN_QUANTIZED_ROW_COUNT = 64


def generate_models(directory):
    """Yield the models. Each is valid until the next is requested."""
    for spec_name, settings in MODEL_CONFIGS.items():
        checkpoint = Checkpoint("hf", directory, spec_name, COMMON_CONFIG | settings["config"], {})
        source = ModelSource(read_spec(MODEL_SPECS_DIRECTORY / f"{spec_name}.yaml"), checkpoint)
        resolve_weight = partialmethod(create_declared_weight, shapes_by_pattern=settings.get("tensors", {}))
        with (
            mock.patch.object(CheckpointResolver, "resolve_weight", resolve_weight),
            mock.patch("gpuplan.api.loader.read_model_source", return_value=source),
        ):
            yield gpuplan.load(spec_name)
    for name, config in encoder_checkpoints.FULL_SIZE_CONFIGS.items():
        yield gpuplan.load(encoder_checkpoints.write_model_directory(directory / name, config))
    for shape_name in synthetic.MODEL_SHAPES:
        if not shape_name.startswith("tiny"):
            yield gpuplan.load(workloads.ensure_model_file(directory, shape_name, "q4_k_m", sparse=True))


def create_declared_weight(_resolver, weight, shape, indices, is_required, shapes_by_pattern):
    """Replace `resolve_weight`: return a weight without data, unless it is optional and no pattern matches it."""
    name = next(iter(weight.tensor_names.get("hf", ())), "").replace("*", "{}").format(*indices)
    shapes = [tuple(other) for pattern, other in shapes_by_pattern.items() if fnmatchcase(name, pattern)]
    if not shapes and weight.default is not None and not is_required:
        return None
    shape = shapes[0] if shapes else shape
    ggml_type = select_weight_type(shape)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    tensor = CheckpointTensor(name, shape, ggml_type.name, Path(), 0, math.prod(shape) // block_size * block_bytes)
    return create_node(Op.WEIGHT, (), shape, "f32", WeightAttributes(tensor))


def select_weight_type(shape):
    """Return Q4_K for a large matrix, or its fallback if a row is not whole blocks. Other weights are F32."""
    if len(shape) < 2 or shape[-2] < MIN_QUANTIZED_ROW_COUNT or shape[-1] % 32:
        return Type.F32
    return Type.Q5_0 if shape[-1] % 256 else Type.Q4_K
