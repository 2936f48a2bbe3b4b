"""The values of the language's random functions, computed from the generator's words in Python's arithmetic."""

import math
from statistics import NormalDist

import numpy as np

from specs.ir.elementwise import _compute_threefry

compute_threefry = np.errstate(over="ignore")(_compute_threefry)


def compute_fractions(size, seed, distribution_key, stream):
    pair_indices, word_indices = np.divmod(np.arange(math.prod(size)).reshape(size), 2)
    return (compute_threefry(seed, distribution_key, pair_indices, stream, word_indices) >> 8) / 2**24


def uniform(low=0, high=1, *, size, seed, stream=0):
    return low + (high - low) * compute_fractions(size, seed, 0, stream)


def normal(loc=0, scale=1, *, size, seed, stream=0):
    compute_quantiles = np.vectorize(NormalDist().inv_cdf, [float])
    return loc + scale * compute_quantiles(compute_fractions(size, seed, 1, stream) + 2**-25)


def integers(low, high, *, size, seed, stream=0):
    indices = np.arange(math.prod(size))
    upper, lower = (compute_threefry(seed, 2, indices, stream, word).astype(object) for word in range(2))
    return (low + ((high - low) * (upper << 32 | lower) >> 64)).astype(np.int64).reshape(size)
