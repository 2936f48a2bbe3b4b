"""Loads a checkpoint's tokenizer, from GGUF metadata or a Hugging Face directory."""

import tokenizers

from gpuplan.text.backend import load_tokenizer_backend
from gpuplan.text.gguf_tokenizer import load_gguf_encoder_backend, load_gguf_tokenizer
from gpuplan.text.huggingface_tokenizer import load_hf_tokenizer
from gpuplan.text.tokenizer import Tokenizer
from specs.checkpoints.checkpoint import Checkpoint


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.format == "gguf":
        return load_gguf_tokenizer(checkpoint)
    return load_hf_tokenizer(checkpoint)


def load_encoder_backend(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    """Return a backend that adds an encoder's special tokens around a text or a pair, and matches none inside it."""
    is_gguf = checkpoint.format == "gguf"
    backend = (
        load_gguf_encoder_backend(checkpoint) if is_gguf else load_tokenizer_backend(checkpoint.path / "tokenizer.json")
    )
    backend.encode_special_tokens = True
    return backend
