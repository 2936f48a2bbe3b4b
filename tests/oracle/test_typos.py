"""No public SciPy or PyTorch name is corrected to a different bundled name."""

import importlib
import importlib.util
import re

import torch

from specs.builtins.operators import ARRAY_ATTRIBUTES
from specs.builtins.registry import BUILTIN_CONSTANTS, BUILTIN_FUNCTIONS
from specs.parser.syntax_tree import LIBRARY_DIRECTORY
from specs.support.typos import suggest_typo_fix

SCIPY_MODULES = ("special", "linalg", "signal", "stats", "fft", "ndimage", "integrate", "spatial.distance")


def test_scipy_and_torch_names_get_no_typo_suggestion():
    namespaces = [torch, torch.Tensor, torch.nn.functional, torch.linalg, torch.special, torch.fft]
    if importlib.util.find_spec("scipy"):  # it is not a dependency
        namespaces += [importlib.import_module(f"scipy.{name}") for name in SCIPY_MODULES]
    bundled_names = {
        *BUILTIN_FUNCTIONS,
        *BUILTIN_CONSTANTS,
        *ARRAY_ATTRIBUTES,
        "repeat",
        "cache",
        "recent",
        "recurrence",
    }
    for path in LIBRARY_DIRECTORY.glob("*.yaml"):
        bundled_names.update(re.findall(r"^  (\w+)\(", path.read_text(), re.MULTILINE))
    names = {name for namespace in namespaces for name in dir(namespace) if not name.startswith("_")}
    lowercase_bundled_names = {name.lower() for name in bundled_names}
    # A trailing underscore marks PyTorch's in-place form of the same function.
    external_names = {name for name in names if name.lower().removesuffix("_") not in lowercase_bundled_names}
    assert sorted(name for name in external_names if suggest_typo_fix(name, bundled_names)) == []
