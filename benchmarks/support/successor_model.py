"""A synthetic checkpoint that generates a known chain of tokens, with every layer's weights still random.

A token of the chain has a large embedding of random signs, which the layers barely change. Its successor's row of the
output matrix has the same signs, and so the largest logit by far.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.support.model_shapes import ModelShape
from benchmarks.synthetic import write_synthetic_model
from specs.checkpoints.loader import open_checkpoint

VALUES_PER_SIGN = 32
EMBEDDING_MAGNITUDE = 1000
SUCCESSOR_LOGIT = 100
FIRST_TOKEN_ID = 256  # the tokens before it are single bytes


def write_successor_model(path: Path, shape: ModelShape, chain_length: int) -> list[int]:
    """Write a Q4_K_M file with untied embeddings, and return its chain: each token id is followed by the next."""
    write_synthetic_model(path, replace(shape, has_tied_embeddings=False), "q4_k_m")
    tensors = open_checkpoint(path).tensors
    signs = np.random.default_rng(0).choice([-1, 1], (chain_length, shape.hidden_size // VALUES_PER_SIGN))
    with path.open("r+b") as file:
        for name, first_row, blocks in (
            ("token_embd.weight", FIRST_TOKEN_ID, _encode_q4_k(signs, EMBEDDING_MAGNITUDE)),
            ("output.weight", FIRST_TOKEN_ID + 1, _encode_q6_k(signs, SUCCESSOR_LOGIT / shape.hidden_size)),
        ):
            file.seek(tensors[name].offset + first_row * tensors[name].nbytes // shape.vocab_size)
            file.write(blocks.tobytes())
    return list(range(FIRST_TOKEN_ID, FIRST_TOKEN_ID + chain_length))


def _encode_q4_k(signs: np.ndarray, magnitude: float) -> np.ndarray:
    """A value is `d * scale * code - dmin * minimum`. Codes and minimums are 1, and a scale is 0 or 2."""
    scales = signs.reshape(-1, 8) + 1
    blocks = np.empty(len(scales), [("d_and_dmin", "<f2", 2), ("scales", "u1", 12), ("codes", "u1", 128)])
    blocks["d_and_dmin"], blocks["codes"] = magnitude, 0x11
    blocks["scales"] = np.hstack([scales[:, :4], np.ones_like(scales[:, :4]), scales[:, 4:] | 0x10])
    return blocks


def _encode_q6_k(signs: np.ndarray, magnitude: float) -> np.ndarray:
    """A value is `d * scale * (code - 32)`, with a scale per 16 values. Codes are 33, and a scale is the sign."""
    scales = signs.reshape(-1, 8).repeat(2, axis=1)
    blocks = np.empty(len(scales), [("low", "u1", 128), ("high", "u1", 64), ("scales", "i1", 16), ("d", "<f2")])
    blocks["low"], blocks["high"], blocks["scales"], blocks["d"] = 0x11, 0xAA, scales, magnitude
    return blocks
