"""BERT, ViT and ResNet model directories with random weights, in full-size or tiny shapes."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

ModelConfig = Mapping[str, Any]
NamedShapes = Iterator[tuple[str, tuple[int, ...]]]


def _create_transformer_config(layer_count: int, hidden_size: int, head_count: int) -> ModelConfig:
    sizes = {"hidden_size": hidden_size, "intermediate_size": 4 * hidden_size}
    return {"num_hidden_layers": layer_count, "num_attention_heads": head_count, **sizes}


def _create_label_config(label_count: int) -> ModelConfig:
    return {"id2label": {str(index): f"label {index}" for index in range(label_count)}}


_BERT, _VIT, _RESNET = ({"model_type": name} for name in ("bert", "vit", "resnet"))
FULL_SIZE_CONFIGS: Mapping[str, ModelConfig] = {
    "MiniLM": {**_BERT, **_create_transformer_config(6, 384, 12), "vocab_size": 30522, "max_position_embeddings": 512},
    "ViT": {
        **_VIT,
        **_create_transformer_config(12, 768, 12),
        **_create_label_config(1000),
        "image_size": 224,
        "patch_size": 16,
    },
    "ResNet-50": {**_RESNET, **_create_label_config(1000), "image_size": 224, "embedding_size": 64}
    | {"depths": [3, 4, 6, 3], "hidden_sizes": [256, 512, 1024, 2048]},
}
TINY_CONFIGS: Mapping[str, ModelConfig] = {
    "MiniLM": {
        **FULL_SIZE_CONFIGS["MiniLM"],
        **_create_transformer_config(1, 16, 2),
        "vocab_size": 50,
        "max_position_embeddings": 40,
    },
    "ViT": {
        **FULL_SIZE_CONFIGS["ViT"],
        **_create_transformer_config(1, 16, 2),
        **_create_label_config(7),
        "image_size": 12,
        "patch_size": 4,
    },
    "ResNet-50": {**FULL_SIZE_CONFIGS["ResNet-50"], **_create_label_config(7), "image_size": 13, "embedding_size": 8}
    | {"depths": [1, 1], "hidden_sizes": [32, 64]},
}


def write_model_directory(directory: Path, config: ModelConfig) -> Path:
    shapes = {"bert": _generate_bert_shapes, "vit": _generate_vit_shapes, "resnet": _generate_resnet_shapes}[
        config["model_type"]
    ](config)
    files: dict[str, Any] = {"config.json": config}
    if "image_size" in config:
        files["preprocessor_config.json"] = {"size": config["image_size"]}
    elif "id2label" not in config:
        stages = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        files["modules.json"] = [{"type": kind, "path": path} for kind, path in stages.items()]
        files["1_Pooling/config.json"] = {"pooling_mode_mean_tokens": True}
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(json.dumps(content))
    write_random_weights(directory, shapes)
    return directory


def write_random_weights(directory: Path, shapes: NamedShapes, dtype: str = "float32") -> None:
    """Write weights whose activations stay near 1 in every layer, so that outputs can be compared."""
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes:
        noise = rng.random(shape, np.float32) - 0.5
        is_gain = len(shape) == 1 and name.endswith(("weight", "running_var"))
        tensor = 1 + noise / 2 if is_gain else noise * (12 / math.prod(shape[1:] or [100])) ** 0.5
        tensors[name] = tensor.astype(dtype, copy=False)
    save_file(tensors, directory / "model.safetensors")


def generate_affine_shapes(module_name: str, *shape: int) -> NamedShapes:
    yield f"{module_name}.weight", shape
    yield f"{module_name}.bias", shape[:1]


def _generate_layer_shapes(config: ModelConfig, attention_name: str, *norm_names: str) -> NamedShapes:
    hidden_size, intermediate_size = config["hidden_size"], config["intermediate_size"]
    for index in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{index}"
        for name in (f"{attention_name}.query", f"{attention_name}.key", f"{attention_name}.value", "output.dense"):
            yield from generate_affine_shapes(f"{layer}.attention.{name}", hidden_size, hidden_size)
        yield from generate_affine_shapes(f"{layer}.intermediate.dense", intermediate_size, hidden_size)
        yield from generate_affine_shapes(f"{layer}.output.dense", hidden_size, intermediate_size)
        for name in norm_names:
            yield from generate_affine_shapes(f"{layer}.{name}", hidden_size)


def _generate_bert_shapes(config: ModelConfig) -> NamedShapes:
    tables = {"word": config["vocab_size"], "position": config["max_position_embeddings"], "token_type": 2}
    for name, row_count in tables.items():
        yield f"embeddings.{name}_embeddings.weight", (row_count, config["hidden_size"])
    yield from generate_affine_shapes("embeddings.LayerNorm", config["hidden_size"])
    yield from _generate_layer_shapes(config, "self", "attention.output.LayerNorm", "output.LayerNorm")
    if "id2label" in config:
        yield from generate_affine_shapes("pooler.dense", config["hidden_size"], config["hidden_size"])
        yield from generate_affine_shapes("classifier", len(config["id2label"]), config["hidden_size"])


def _generate_vit_shapes(config: ModelConfig) -> NamedShapes:
    hidden_size, patch_size = config["hidden_size"], config["patch_size"]
    yield "embeddings.cls_token", (1, 1, hidden_size)
    yield "embeddings.position_embeddings", (1, (config["image_size"] // patch_size) ** 2 + 1, hidden_size)
    yield from generate_affine_shapes("embeddings.patch_embeddings.projection", hidden_size, 3, patch_size, patch_size)
    yield from _generate_layer_shapes(config, "attention", "layernorm_before", "layernorm_after")
    yield from generate_affine_shapes("layernorm", hidden_size)
    yield from generate_affine_shapes("classifier", len(config["id2label"]), hidden_size)


def _generate_resnet_shapes(config: ModelConfig) -> NamedShapes:
    def generate_conv_shapes(
        module_name: str, input_channels: int, output_channels: int, kernel_size: int
    ) -> NamedShapes:
        yield f"{module_name}.convolution.weight", (output_channels, input_channels, kernel_size, kernel_size)
        for part in ("weight", "bias", "running_mean", "running_var"):
            yield f"{module_name}.normalization.{part}", (output_channels,)

    channels = config["embedding_size"]
    yield from generate_conv_shapes("embedder.embedder", 3, channels, 7)
    for stage, (depth, width) in enumerate(zip(config["depths"], config["hidden_sizes"], strict=True)):
        yield from generate_conv_shapes(f"encoder.stages.{stage}.layers.0.shortcut", channels, width, 1)
        for index in range(depth):
            conv_sizes = (channels, width // 4, 1), (width // 4, width // 4, 3), (width // 4, width, 1)
            for conv_index, sizes in enumerate(conv_sizes):
                yield from generate_conv_shapes(f"encoder.stages.{stage}.layers.{index}.layer.{conv_index}", *sizes)
            channels = width
    yield from generate_affine_shapes("classifier.1", len(config["id2label"]), channels)
