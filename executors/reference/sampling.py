"""The sampler on NumPy. sample.wgsl is the device's implementation."""

import numpy as np

from executors.interface import Array


def filter_candidate_tokens(
    logits: Array, temperature: float, top_k: float, top_p: float, min_p: float
) -> tuple[Array, Array]:
    """Return the tokens that pass `top_k`, `top_p` and `min_p`, by descending probability, and their probabilities."""
    order = np.argsort(-logits, kind="stable")[: int(top_k) or None]
    weights = np.exp((logits[order].astype(np.float64) - logits[order[0]]) / (temperature or 1))
    preceding_weight = np.cumsum(weights) - weights
    candidate_count = max(1, int(np.sum((preceding_weight < top_p * weights.sum()) & (weights >= min_p))))
    return order[:candidate_count], weights[:candidate_count] / weights[:candidate_count].sum()


def sample_token(
    logits: Array, temperature: float, top_k: float, top_p: float, min_p: float, seed: int, counter: int
) -> int:
    """Return the token id that `seed` and `counter` sample, or -1 if the maximum of `logits` is not finite."""
    if not np.isfinite(logits.max()):
        return -1
    tokens, probabilities = filter_candidate_tokens(logits, temperature, top_k, top_p, min_p)
    uniform_sample = (_mix_bits(_mix_bits(seed + 0x9E3779B9) ^ _mix_bits(counter)) >> 8) / 2**24
    return int(
        tokens[min(len(tokens) - 1, int(np.searchsorted(np.cumsum(probabilities), uniform_sample, side="right")))]
    )


def _mix_bits(x: int) -> int:
    """Hash `x` as sample.wgsl does, so that a seed samples the same tokens when the device also sorts candidates."""
    x %= 2**32
    x = (x ^ x >> 16) * 0x7FEB352D % 2**32
    x = (x ^ x >> 15) * 0x846CA68B % 2**32
    return x ^ x >> 16
