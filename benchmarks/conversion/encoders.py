"""GGUF conversion of BERT and nomic-bert."""

import gguf
from gguf import MODEL_ARCH as Arch

from benchmarks.conversion.decoders import get_common_hyperparameters
from benchmarks.conversion.tensors import NamedWeights, get_gguf_name, read_tensors
from benchmarks.support.gguf_metadata import add_hyperparameters
from specs.checkpoints.checkpoint import Checkpoint

ENCODER_ARCHITECTURES = {"bert": Arch.BERT, "nomic_bert": Arch.NOMIC_BERT}
CLASSIFIER_TENSOR_NAMES = {"pooler.dense": "cls", "classifier": "cls.output"}


def convert_encoder(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> NamedWeights:
    """Add the hyperparameters to `writer`, and yield the GGUF name and values of each tensor."""
    config = checkpoint.metadata
    encoder_values = {
        "attention.causal": False,
        "attention.layer_norm_epsilon": config["layer_norm_eps"],
        "rope.freq_base": config.get("rope_parameters", {}).get("rope_theta"),
    }
    add_hyperparameters(writer, get_common_hyperparameters(config) | encoder_values)
    writer.add_token_type_count(config["type_vocab_size"])
    name_map = gguf.get_tensor_name_map(ENCODER_ARCHITECTURES[checkpoint.architecture], config["num_hidden_layers"])
    for name, values in read_tensors(checkpoint):
        module_name, _, suffix = name.removeprefix("bert.").rpartition(".")
        if module_name not in CLASSIFIER_TENSOR_NAMES:
            yield get_gguf_name(f"{module_name}.{suffix}", name_map), values
        elif "classifier.weight" in checkpoint.tensors:
            yield f"{CLASSIFIER_TENSOR_NAMES[module_name]}.{suffix}", values
