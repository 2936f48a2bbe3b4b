"""Convert a Hugging Face checkpoint to an f16 GGUF file that llama.cpp also reads.

python -m benchmarks.convert HuggingFaceTB/SmolLM2-135M-Instruct smollm2-f16.gguf

With --mmproj, it converts the checkpoint's vision tower instead.
"""

import argparse
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from benchmarks.conversion.decoders import FAMILIES, convert_decoder
from benchmarks.conversion.encoders import ENCODER_ARCHITECTURES, convert_encoder
from benchmarks.conversion.projectors import PROJECTOR_FAMILIES, TOWER_TENSOR_PATTERN, convert_projector
from benchmarks.conversion.qwen35 import QWEN_ARCHITECTURE_NAMES, convert_qwen35
from benchmarks.conversion.tensors import NamedWeights, rename_tensors
from benchmarks.conversion.tokenizer import add_tokenizer
from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.loader import open_checkpoint
from specs.support.errors import UserError

POOLING_TYPES = {"mean": gguf.PoolingType.MEAN, "cls": gguf.PoolingType.CLS, "lasttoken": gguf.PoolingType.LAST}
F32_TENSOR_SUFFIXES = (
    *("position_embd.weight", "token_types.weight", "ffn_gate_inp.weight", "ssm_conv1d.weight", "conv.weight"),
    *("norm.weight", ".bias", "ssm_a", "ssm_d"),
)


def convert_to_gguf(source: str | Path, output_path: str | Path, *, f32: bool = False) -> None:
    """Write `source` (a directory or hub id) to `output_path`, with its tokenizer and chat template if present."""
    checkpoint = _select_text_model(open_checkpoint(source))
    _require_architecture(checkpoint, CONVERTERS)
    if "moe" in checkpoint.metadata.get("layers_block_type", ()):
        checkpoint = replace(checkpoint, architecture="nemotron_h_moe")
    architecture_name, convert_family = CONVERTERS[checkpoint.architecture]
    writer = gguf.GGUFWriter(output_path, architecture_name)
    writer.add_vocab_size(checkpoint.metadata["vocab_size"])
    add_tokenizer(writer, checkpoint)
    if settings := checkpoint.metadata.get("sentence_transformers"):
        writer.add_pooling_type(POOLING_TYPES[settings["pooling"].partition("_")[0]])
    _write_tensors(writer, convert_family(writer, checkpoint), f32)


def convert_to_mmproj(source: str | Path, output_path: str | Path, *, f32: bool = False) -> None:
    """Write the vision tower of `source` to `output_path`."""
    _require_architecture(checkpoint := open_checkpoint(source), PROJECTOR_FAMILIES)
    writer = gguf.GGUFWriter(output_path, "clip")
    _write_tensors(writer, convert_projector(writer, checkpoint), f32)


def _require_architecture(checkpoint: Checkpoint, architectures: Collection[str]) -> None:
    if checkpoint.format != "hf" or checkpoint.architecture not in architectures:
        raise UserError(
            f"Cannot convert {checkpoint.path} (format '{checkpoint.format}', architecture "
            f"'{checkpoint.architecture}'): expected a Hugging Face checkpoint with model_type in "
            f"{', '.join(sorted(architectures))}."
        )


def _select_text_model(checkpoint: Checkpoint) -> Checkpoint:
    """Return the language model of a multimodal `checkpoint`, with the tensor names that it has on its own."""
    if not (config := checkpoint.metadata.get("text_config")):
        return checkpoint
    names = {
        name: re.sub(r"language_model\.|text_model\.", "", name)
        for name in checkpoint.tensors
        if not TOWER_TENSOR_PATTERN.search(name)
    }
    return replace(
        checkpoint,
        architecture=config.get("model_type", checkpoint.architecture),
        metadata={**config, "vision_config": checkpoint.metadata.get("vision_config")},
        tensors={new_name: replace(checkpoint.tensors[name], name=new_name) for name, new_name in names.items()},
    )


def _write_tensors(writer: gguf.GGUFWriter, weights: NamedWeights, f32: bool) -> None:
    writer.add_file_type(gguf.LlamaFileType.ALL_F32 if f32 else gguf.LlamaFileType.MOSTLY_F16)
    for name, values in weights:
        is_f32 = f32 or values.ndim == 1 or name.endswith(F32_TENSOR_SUFFIXES)
        writer.add_tensor(name, np.ascontiguousarray(values, np.float32 if is_f32 else np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _convert_gpt2(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> NamedWeights:
    config = checkpoint.metadata
    writer.add_context_length(config["n_positions"])
    writer.add_block_count(config["n_layer"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    for name, values in rename_tensors(checkpoint, gguf.MODEL_ARCH.GPT2, config["n_layer"]):
        yield name, values.T if name.startswith("blk.") else values  # Conv1D stores [in, out]


# The GGUF architecture name and the conversion function of each model_type.
CONVERTERS = {
    "gpt2": ("gpt2", _convert_gpt2),
    **{key: (gguf.MODEL_ARCH_NAMES[family.architecture], convert_decoder) for key, family in FAMILIES.items()},
    **{key: (gguf.MODEL_ARCH_NAMES[value], convert_encoder) for key, value in ENCODER_ARCHITECTURES.items()},
    **{key: (name, convert_qwen35) for key, name in QWEN_ARCHITECTURE_NAMES.items()},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Hugging Face directory or hub id")
    parser.add_argument("out", help="the GGUF file to write")
    parser.add_argument("--f32", action="store_true", help="keep the matrices in f32")
    parser.add_argument("--mmproj", action="store_true", help="convert the vision tower")
    arguments = parser.parse_args()
    convert = convert_to_mmproj if arguments.mmproj else convert_to_gguf
    try:
        convert(arguments.model, arguments.out, f32=arguments.f32)
    except (UserError, OSError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
