"""A digest of the planner's source code, which invalidates cache entries written by other versions."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def compute_code_digest() -> str:
    digest = hashlib.sha256()
    for package in ("cost_models", "planner", "specs"):
        for path in sorted(Path(__file__).parent.with_name(package).rglob("*")):
            if path.suffix in (".py", ".wgsl", ".yaml"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
