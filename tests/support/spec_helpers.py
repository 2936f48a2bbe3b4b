"""Writes small specs and runs them on NumPy."""

import json
import re
import warnings
from textwrap import dedent

import numpy as np
from safetensors.numpy import save_file

import gpuplan
from tests.support.generators import random_draws

SPEC_DTYPES = {"f": "f32", "i": "i32", "u": "u32", "c": "c64", "b": "bool"}
NUMPY_DTYPES = {"f": np.float32, "i": np.int32, "u": np.uint32, "c": np.complex64, "b": np.bool_}


def write_spec(directory, text, file_name="spec.yaml"):
    """Write a spec and return its path. The version line is prepended, so `text` starts on line 2."""
    path = directory / file_name
    path.write_text("spec: 1\n" + dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def run_spec(directory, text, /, **inputs):
    return gpuplan.load(write_spec(directory, text), device="numpy")(**inputs)


def evaluate_expression(directory, expression, arrays, device="numpy", import_libraries=False):
    used_arrays = {name: array for name, array in arrays.items() if name in re.findall(r"\w+", expression)}
    declarations = "".join(
        f"  {name}: {SPEC_DTYPES[array.dtype.kind]}{list(array.shape)}\n" for name, array in used_arrays.items()
    )
    imports = "import: [nn, numpy]\n" if import_libraries else ""
    path = write_spec(
        directory, f"{imports}inputs:\n{declarations}graph:\n  result: {json.dumps(expression)}\noutputs: [result]\n"
    )
    return gpuplan.load(path, device=device)(**used_arrays)["result"]


def add_at(a, indices, b):
    result = np.array(a, np.result_type(a, b))
    np.add.at(result, indices, b)
    return result


def top_k(x, k, axis=-1):
    order = np.take(np.argsort(-x.astype(float), axis, stable=True), range(k), axis)
    return np.take_along_axis(x, order, axis), order


def _make_scan(ufunc):
    return lambda x, axis=None: ufunc.accumulate(np.ravel(x) if axis is None else x, axis or 0)


def segment_reduce(data, offsets, reduce="sum", axis=0):
    limits = np.iinfo(np.int32 if data.dtype.kind == "i" else np.uint32)
    low, high = (-np.inf, np.inf) if data.dtype.kind == "f" else (limits.min, limits.max)
    identity = {"sum": 0, "prod": 1, "max": low, "min": high}[reduce]
    results = [getattr(np, reduce)(part, axis, initial=identity) for part in np.split(data, offsets, axis)]
    return np.stack(results, axis).take(range(1, len(offsets)), axis)


NON_NUMPY_FUNCTIONS = {
    **{name: getattr(np.fft, name) for name in np.fft.__all__},
    "norm": np.linalg.norm,
    **{name: getattr(random_draws, name) for name in ("uniform", "normal", "integers")},
    "segment_reduce": segment_reduce,
    "csr_matvec": lambda data, indices, indptr, x: segment_reduce((data * x[indices].T).T, indptr),
    "add_at": add_at,
    "top_k": top_k,
    "cummax": _make_scan(np.maximum),
    "cummin": _make_scan(np.minimum),
}


def evaluate_with_numpy(expression, arrays):
    namespace = {"true": True, "false": False, "null": None, "f32": np.float32, "i32": np.int32}
    namespace |= {"u32": np.uint32, "c64": np.complex64}
    namespace["sliding_window_view"] = np.lib.stride_tricks.sliding_window_view
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.asarray(eval(expression, vars(np) | NON_NUMPY_FUNCTIONS | namespace | arrays))


def assert_matches_numpy(actual, expected):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, NUMPY_DTYPES[expected.dtype.kind])
    if expected.dtype.kind in "fc":
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    else:
        np.testing.assert_array_equal(actual, expected)


def write_checkpoint(directory, config, tensors):
    """Write a Hugging Face checkpoint into `directory`, and return `directory`."""
    (directory / "config.json").write_text(json.dumps({"model_type": "toy", **config}))
    save_file(
        {name: np.asarray(tensor, np.float32) for name, tensor in tensors.items()}, directory / "model.safetensors"
    )
    return directory
