"""Typo correction for names in expressions, where a similar name is usually a different function."""

import builtins
import math
from collections.abc import Iterable

import numpy as np

MIN_LENGTH_FOR_TWO_EDITS = 9
# The SciPy and PyTorch names that are within typo distance of a bundled name, and that NumPy lacks.
# tests/oracle/test_typos.py lists any that are missing.
SCIPY_AND_TORCH_NAMES = frozenset(
    """
    H avg_pool3d celu complex32 conv3d cosm dim elu erfi exp1 expi expm expn glu gmean gstd hfft2 hmean ihfft2 int2
    int3 le le_ logm lqn max_pool3d max_unpool1d max_unpool2d msort mvn nn nsum os pmean prelu psi qint32 relu6 rrelu
    rsqrt selu sem sgn signm sinm smm sqrtm sub tan_ tanhm tanm tmax tmean tmin topk tstd tvar uint2 uint3 zero_
    """.split()  # noqa: SIM905
)


def suggest_typo_fix(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that names the closest candidate, or "" if `name` is not evidently a typo of one."""
    names, lowercase_name = sorted(set(candidates) - {name}), name.lower()
    matches = [candidate for candidate in names if candidate.lower() == lowercase_name]
    if not matches and not (is_external_name(name) or is_external_name(lowercase_name)):
        for max_edits in (1, 2) if len(name) >= MIN_LENGTH_FOR_TWO_EDITS else (1,):
            matches += [candidate for candidate in names if _is_within_edits(name, candidate, max_edits)]
    return f" Did you mean '{matches[0]}'?" if matches else ""


def is_external_name(name: str) -> bool:
    """Return whether Python, NumPy, SciPy or PyTorch defines `name`."""
    namespaces = (builtins, math, np, np.ndarray, np.linalg, np.fft, np.random)
    return name in SCIPY_AND_TORCH_NAMES or any(name in dir(namespace) for namespace in namespaces)


def _is_within_edits(first: str, second: str, max_edits: int) -> bool:
    """Return whether `max_edits` insertions, deletions, substitutions or transpositions turn `first` into `second`."""
    if first == second:
        return True
    if not max_edits or abs(len(first) - len(second)) > max_edits:
        return False
    mismatches = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    prefix_length = next(mismatches, min(len(first), len(second)))
    first, second = first[prefix_length:], second[prefix_length:]
    remainders = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    if first[:2] == second[:2][::-1]:
        remainders.append((first[2:], second[2:]))
    return any(_is_within_edits(*pair, max_edits - 1) for pair in remainders)
