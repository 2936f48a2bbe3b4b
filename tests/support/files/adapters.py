"""Writes LoRA adapters."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.files.gguf_files import open_gguf_writer


def write_peft_adapter(directory, tensors, **settings):
    directory.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings
    (directory / "adapter_config.json").write_text(json.dumps(config))
    stored_tensors = {f"base_model.model.{name}": values for name, values in tensors.items()}
    save_file(stored_tensors, directory / "adapter_model.safetensors")
    return directory


def write_gguf_adapter(path, tensors, architecture="llama", alpha=8.0):
    with open_gguf_writer(path, architecture) as writer:
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", alpha)
        for name, values in tensors.items():
            writer.add_tensor(name, values)
    return path


def generate_gguf_factors(checkpoint, tensor_names, rank=4, scale=0.1):
    """Return random `lora_a` and `lora_b` tensors for the `tensor_names` of a GGUF `checkpoint`."""
    rng, factors = np.random.default_rng(0), {}
    for name in tensor_names:
        *stack_shape, row_count, column_count = checkpoint.tensors[name].shape
        shapes = (*stack_shape, rank, column_count), (*stack_shape, row_count, rank)
        if name == "token_embd.weight":
            shapes = (row_count, rank), (column_count, rank)
        for role, shape in zip("ab", shapes, strict=True):
            factors[f"{name}.lora_{role}"] = rng.standard_normal(shape, np.float32) * scale
    return factors
