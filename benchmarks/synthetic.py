"""Write a GGUF file with a published model's exact shapes, random weights and a synthetic vocabulary.

Speed does not depend on the weights' values, so such a file can replace a model that is too large to transfer.

    python -m benchmarks.synthetic llama-3.1-8b q4_k_m out.gguf
"""

import argparse
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.support.gguf_metadata import add_hyperparameters
from benchmarks.support.model_shapes import ModelShape, get_hyperparameters, iterate_tensor_shapes
from benchmarks.support.random_blocks import generate_random_blocks
from benchmarks.support.synthetic_vocabulary import add_vocabulary
from planner.layouts.quantization_formats import GGUF_FORMATS

MODEL_SHAPES = {
    "tiny": ModelShape("llama", 2, 256, 512, 4, 2, 64, 1024, True),
    "tiny-moe": ModelShape("qwen3moe", 2, 256, 256, 4, 2, 64, 1024, True, expert_count=16, experts_per_token=4),
    "smollm2-135m": ModelShape("llama", 30, 576, 1536, 9, 3, 64, 49152, True),
    "qwen3-0.6b": ModelShape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True),
    "llama-3.2-1b": ModelShape("llama", 16, 2048, 8192, 32, 8, 64, 128256, True),
    "smollm2-1.7b": ModelShape("llama", 24, 2048, 8192, 32, 32, 64, 49152, True),
    "llama-3.2-3b": ModelShape("llama", 28, 3072, 8192, 24, 8, 128, 128256, True),
    "llama-3.1-8b": ModelShape("llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
    "phi-4-mini": ModelShape("phi3", 32, 3072, 8192, 24, 8, 128, 200064, True, rotary_dim=96),
    "gemma-3-4b": ModelShape("gemma3", 34, 2560, 10240, 8, 4, 256, 262208, True, sliding_window=1024),
    "mistral-7b": ModelShape("llama", 32, 4096, 14336, 32, 8, 128, 32768, False),
    "qwen3-30b-a3b": ModelShape(
        "qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, False, expert_count=128, experts_per_token=8
    ),
    "mixtral-8x7b": ModelShape("llama", 32, 4096, 14336, 32, 8, 128, 32000, False, expert_count=8, experts_per_token=2),
    "qwen3.5-35b-a3b": ModelShape(
        "qwen35moe",
        40,
        2048,
        512,
        16,
        2,
        256,
        248320,
        False,
        256,
        8,
        rotary_dim=64,
        dense_size=512,
        delta_net_head_count=32,
    ),
    "gemma-4-e4b": ModelShape(
        "gemma4",
        42,
        2560,
        10240,
        8,
        2,
        256,
        262144,
        True,
        sliding_window=512,
        shared_kv_layer_count=18,
        per_layer_size=256,
    ),
    "gemma-4-26b-a4b": ModelShape(
        "gemma4",
        30,
        2816,
        704,
        16,
        8,
        256,
        262144,
        True,
        128,
        8,
        sliding_window=1024,
        dense_size=2112,
        global_kv_head_count=2,
    ),
    "gpt-oss-20b": ModelShape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, False, 32, 4, sliding_window=128),
}
PURE_MIX_PREFIX = "pure-"  # followed by a format name: the mix with every matrix in that format
QUANTIZATION_MIXES = (
    "f16",
    "q8_0",
    "q4_0",
    "q4_k_m",
    "mxfp4_moe",
    *(PURE_MIX_PREFIX + name.lower() for name in GGUF_FORMATS),
)
# The types that llama-quantize falls back to when a row is not whole blocks. For the others it is IQ4_NL.
FALLBACK_TYPES = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
F32_MATRIX_NAMES = ("ffn_gate_inp.weight", "ssm_conv1d.weight")

CHUNK_ELEMENT_COUNT = 1 << 22  # elements per write
POOL_ELEMENT_COUNT = 1 << 24  # random elements generated per type; a large file reuses slices of them


@dataclass(frozen=True)
class WeightInfo:
    name: str
    shape: tuple[int, ...]
    ggml_type: Type

    @property
    def nbytes(self) -> int:
        values_per_block, block_bytes = gguf.GGML_QUANT_SIZES[self.ggml_type]
        return math.prod(self.shape) // values_per_block * block_bytes


def write_synthetic_model(
    path: str | Path, shape: ModelShape, quantization_mix: str, seed: int = 0, *, sparse: bool = False
) -> None:
    """Write the model to `path`. With `sparse`, write a sparse file in which all tensor data is zero."""
    if quantization_mix not in QUANTIZATION_MIXES:
        raise ValueError(f"quantization_mix must be one of {', '.join(QUANTIZATION_MIXES)}, got {quantization_mix!r}")
    weights = list(_generate_weight_infos(shape, quantization_mix))
    _write_header(path, shape, weights)
    rng = np.random.default_rng(seed)
    element_counts = {
        ggml_type: sum(math.prod(weight.shape) for weight in weights if weight.ggml_type == ggml_type)
        for ggml_type in Type
    }
    get_block_pool = cache(
        lambda ggml_type: generate_random_blocks(rng, min(POOL_ELEMENT_COUNT, 2 * element_counts[ggml_type]), ggml_type)
    )
    with Path(path).open("r+b") as file:
        file.seek(0, os.SEEK_END)
        for weight in weights:
            file.seek(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT, os.SEEK_CUR)
            if sparse:
                file.seek(weight.nbytes, os.SEEK_CUR)
                continue
            element_count = math.prod(weight.shape)
            if weight.ggml_type == Type.F32:
                file.write(rng.uniform(*_get_value_range(weight.name), element_count).astype(np.float32).data)
                continue
            blocks = get_block_pool(weight.ggml_type)
            for start in range(0, element_count, CHUNK_ELEMENT_COUNT):
                block_count = (
                    min(CHUNK_ELEMENT_COUNT, element_count - start) // gguf.GGML_QUANT_SIZES[weight.ggml_type][0]
                )
                first_block = rng.integers(len(blocks) - block_count + 1)
                file.write(blocks[first_block : first_block + block_count].data)
        file.truncate(file.tell() + -file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT)


def _write_header(path: str | Path, shape: ModelShape, weights: list[WeightInfo]) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    add_hyperparameters(writer, get_hyperparameters(shape))
    add_vocabulary(writer, shape.vocab_size)
    for weight in weights:
        writer.add_tensor_info(weight.name, weight.shape, np.dtype(np.float32), weight.nbytes, weight.ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def _generate_weight_infos(shape: ModelShape, quantization_mix: str) -> Iterator[WeightInfo]:
    for name, layer, sizes in iterate_tensor_shapes(shape):
        is_matrix = len(sizes) > 1 and name.endswith(".weight") and name not in F32_MATRIX_NAMES
        ggml_type = (
            _select_matrix_type(quantization_mix, name.removesuffix(".weight"), layer or 0, shape)
            if is_matrix
            else Type.F32
        )
        if sizes[-1] % gguf.GGML_QUANT_SIZES[ggml_type][0]:
            ggml_type = FALLBACK_TYPES.get(ggml_type, Type.IQ4_NL)
        yield WeightInfo(name if layer is None else f"blk.{layer}.{name}", sizes, ggml_type)


def _get_value_range(tensor_name: str) -> tuple[float, float]:
    """Return the bounds of the uniform distribution of the F32 tensor `tensor_name`."""
    if any(word in tensor_name for word in ("norm", "scale", "rope_freqs")):
        return 0.8, 1.2
    return (-1.2, -0.8) if tensor_name.endswith("ssm_a") else (-0.035, 0.035)


def _select_matrix_type(quantization_mix: str, tensor_name: str, layer_index: int, shape: ModelShape) -> Type:
    """Return the type that llama-quantize selects for matrix `tensor_name` under `quantization_mix`."""
    if quantization_mix == "pure-nvfp4" and tensor_name == "token_embd" and shape.has_tied_embeddings:
        return Type.Q4_0  # of the same size; llama.cpp rejects a tied output head in NVFP4
    if quantization_mix in ("f16", "q8_0") or quantization_mix.startswith(PURE_MIX_PREFIX):
        return Type[quantization_mix.removeprefix(PURE_MIX_PREFIX).upper()]
    if quantization_mix == "mxfp4_moe":
        return Type.MXFP4 if tensor_name.endswith("_exps") else Type.Q8_0
    if tensor_name == "per_layer_model_proj":
        return Type.F16
    if tensor_name == "output" or (tensor_name.endswith("token_embd") and shape.has_tied_embeddings):
        return Type.Q6_K
    if quantization_mix == "q4_0":
        return Type.Q4_0
    edge_layer_count = shape.layer_count // 8
    has_more_bits = (
        layer_index < edge_layer_count
        or layer_index >= 7 * shape.layer_count // 8
        or (layer_index - edge_layer_count) % 3 == 2
    )
    if shape.expert_count == 8 and tensor_name in ("attn_k", "attn_v", "attn_output"):
        return Type.Q5_K if tensor_name == "attn_output" else Type.Q8_0
    return Type.Q6_K if has_more_bits and tensor_name.startswith(("attn_v", "attn_qkv", "ffn_down")) else Type.Q4_K


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=MODEL_SHAPES)
    parser.add_argument("mix", choices=QUANTIZATION_MIXES)
    parser.add_argument("path")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sparse", action="store_true", help="write only the header; every weight is zero")
    arguments = parser.parse_args()
    write_synthetic_model(
        arguments.path, MODEL_SHAPES[arguments.shape], arguments.mix, arguments.seed, sparse=arguments.sparse
    )


if __name__ == "__main__":
    main()
