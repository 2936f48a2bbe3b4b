"""Suggestions for the error messages about unknown names and methods."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from specs.builtins.operators import ARRAY_ATTRIBUTES
from specs.builtins.registry import ARRAY_METHODS, BUILTIN_FUNCTIONS
from specs.parser.syntax_tree import LIBRARY_DIRECTORY
from specs.parser.yaml_loader import read_yaml_document
from specs.support.typos import is_external_name, suggest_typo_fix

PYTHON_MODULE_NAMES = ("np", "numpy", "jnp", "torch", "F", "nn", "math", "linalg", "random")
# Each replacement states the conditions under which it equals the original.
_NAMES_BY_REPLACEMENT = {
    "astype(x, i32), or the type i32, which is the only signed integer type and has 32 bits": ("int", "long", "int64"),
    "astype(x, f32), or the type f32, which is the only floating-point type": (
        *("float", "double", "half", "float64", "float16", "bfloat16", "f64", "f16"),
    ),
    "x ** n": ("pow",),
    "x ** -0.5": ("rsqrt",),
    "top_k(x, k) for the last axis": ("topk",),
    "exp(1)": ("e",),
    "the type c64, which is the only complex type and has f32 parts": ("complex128",),
    "x + 1j * y": ("complex",),
    "a @ b for vectors and matrices, a * b for a scalar, or einsum for more axes": ("dot",),
    "arange(n), or arange(start, stop, step)": ("range",),
    "concatenate([a, b], axis)": ("cat", "concat"),
    "concatenate([a, b], 1), or concatenate([a, b], 0) for vectors": ("hstack",),
    "concatenate([a, b], 0), or stack([a, b]) for vectors": ("vstack",),
    "slices, such as x[:n] and x[n:] for axis 0, or x[..., :n] and x[..., n:] for the last axis": ("split", "chunk"),
    "the argument itself, such as [1, 2] or x": ("array", "asarray", "tensor"),
    "reshape(x, shape) for a view with another shape": ("view",),
    "reshape(x, -1) to flatten all axes, or reshape(x, [len(x), -1]) to keep the first": ("flatten",),
    "reshape(x, -1)": ("ravel",),
    "expand_dims(x, axis), with `import: [numpy]`": ("unsqueeze",),
    "the index 0 for each axis of length 1, such as x[0] for axis 0, or x[:, 0] for axis 1": ("squeeze",),
    "the slice ::-1 for each axis to reverse, such as x[::-1] for axis 0, or x[::-1, ::-1] for two axes": ("flip",),
    "transpose(x, axes)": ("permute",),
    "transpose(x, axes), where axes lists every axis in its new order": ("moveaxis", "swapaxes"),
}
_REPLACEMENTS = {name: replacement for replacement, names in _NAMES_BY_REPLACEMENT.items() for name in names}
_METHOD_NOTES = {
    **dict.fromkeys(("var", "std"), " It divides by N, as NumPy does; PyTorch divides by N - 1."),
    "sort": " It returns a sorted copy.",
}
_UNSUPPORTED_MODULES = ("linalg", "random", "scipy")


def suggest_for_unknown_name(name: str, scope: Mapping[str, Any]) -> str:
    # The libraries' params come from a checkpoint, so they are not suggested without one.
    if library := _find_defining_library(name, ("blocks", "params") if scope["format"] else ("blocks",)):
        return f" Add '{library}' to the imports, as in `import: [{library}]`."
    return _suggest_replacement(name) or _format_unknown_name_suggestion(name, filter(str.isidentifier, scope))


def suggest_for_unknown_method(name: str) -> str:
    if name == "size":
        return " Write x.size, with no parentheses, for the element count. PyTorch's x.size(axis) is x.shape[axis]."
    if name in ARRAY_ATTRIBUTES:
        return f" Write x.{name}, with no parentheses."
    if name == "where":
        return " Write where(condition, x, y)."
    note = _METHOD_NOTES.get(name, "")
    if name in BUILTIN_FUNCTIONS:
        has_options = len(inspect.signature(BUILTIN_FUNCTIONS[name]).parameters) > 1
        return f" Write {name}(x{', ...' * has_options}).{note}"
    if library := _find_defining_library(name, ("blocks",)):
        return f" Write {name}(x), with `import: [{library}]`. Any other arguments follow x.{note}"
    return _suggest_replacement(name) or _format_unknown_name_suggestion(name, ARRAY_METHODS)


def _suggest_replacement(name: str) -> str:
    return f" Write {_REPLACEMENTS[name]}." if name in _REPLACEMENTS else ""


def _format_unknown_name_suggestion(name: str, candidates: Iterable[str]) -> str:
    if name in _UNSUPPORTED_MODULES:
        return f" Specs have no {name} module."
    return suggest_typo_fix(name, candidates) or (" Specs have no such built-in." if is_external_name(name) else "")


def _find_defining_library(name: str, sections: Iterable[str]) -> str | None:
    """Return the name of the bundled library that declares `name` in one of `sections`, or None."""
    for path in sorted(LIBRARY_DIRECTORY.glob("*.yaml")):
        # Parsing every library would take longer than the rest of reporting the error.
        text = path.read_text(encoding="utf-8")
        if f"\n  {name}(" in text or f"\n  {name}:" in text:
            document = read_yaml_document(path).as_mapping("a spec")
            keys = [key for section in sections if section in document for key in document[section].as_mapping(section)]
            if any(key.partition("(")[0] == name for key in keys):
                return path.stem
    return None
