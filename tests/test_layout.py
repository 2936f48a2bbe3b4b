"""Limits on the source tree that import-linter does not check."""

from collections import Counter
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = ("benchmarks", "cost_models", "executors", "gpuplan", "planner", "specs", "tests")
MAX_MODULES_PER_DIRECTORY = 20


def test_no_directory_exceeds_the_module_limit():
    module_counts = Counter(
        path.parent for name in SOURCE_DIRECTORIES for path in (REPOSITORY_ROOT / name).rglob("*.py")
    )
    assert {path: count for path, count in module_counts.items() if count > MAX_MODULES_PER_DIRECTORY} == {}
