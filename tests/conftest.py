import gc
import os
import re
import signal
import tempfile
from functools import partial
from pathlib import Path

import pytest

from benchmarks.support import workloads
from executors.webgpu.adapters import find_adapter, get_driver_suggestion
from tests.support.devices import open_test_device

# Net allocations between two collections. At the default of 700, collections take 5% of the suite's time.
GC_THRESHOLD = 50_000
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # the workers already occupy every core
    # Reuse freed memory. In a virtual machine that returns free pages to its host, faulting in 1 GB takes over 10 s.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2 << 30),
    "NUMPY_MADVISE_HUGEPAGE": "0",
}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--regenerate", action="store_true", help="rewrite expected plans and generated docs")
    parser.addoption("--device", help="the adapter to test on, as `gpuplan --device` names it")
    parser.addoption("--minimal", action="store_true", help="test within WebGPU's minimum limits")


def pytest_configure(config):
    """Set up the environment that workers and subprocesses inherit, with a cache separate from the user's."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT, which tests send
    gc.set_threshold(GC_THRESHOLD)
    if not hasattr(config, "workerinput"):
        cache_directory = tempfile.TemporaryDirectory(prefix="gpuplan-tests-")
        config.add_cleanup(cache_directory.cleanup)
        os.environ["GPUPLAN_CACHE"] = cache_directory.name
        if config.getoption("numprocesses", None):
            os.environ.update(WORKER_ENVIRONMENT | dict(os.environ))


def pytest_collection_modifyitems(config, items):
    """Deselect slow tests, unless `--slow`, `--regenerate`, `-m` or a test id is given."""
    has_test_id = any("::" in argument for argument in config.args)
    if not (config.option.slow or config.option.regenerate or config.option.markexpr or has_test_id):
        config.hook.pytest_deselected(items=[item for item in items if is_slow(item)])
        items[:] = [item for item in items if not is_slow(item)]


def pytest_collection_finish():
    """Exclude the modules and test items from garbage collection, which would spend half a second on each pass."""
    gc.freeze()


def pytest_runtest_setup():
    gc.set_threshold(GC_THRESHOLD)  # again, since a command that runs in this process restores the default


def is_slow(item):
    """Return whether `item` is marked slow, for a case id that the marker's `ids` or `except_ids` pattern selects."""
    marker = item.get_closest_marker("slow")
    if marker and "ids" in marker.kwargs:
        return bool(re.search(marker.kwargs["ids"], item.callspec.id))
    if marker and "except_ids" in marker.kwargs:
        return not re.search(marker.kwargs["except_ids"], item.callspec.id)
    return marker is not None


@pytest.fixture(scope="session")
def adapter(request):
    selected_adapter = find_adapter(request.config.getoption("--device"))
    if selected_adapter is None:
        pytest.exit(f"The tests need a hardware or software GPU adapter: {get_driver_suggestion()}.", returncode=1)
    return selected_adapter


@pytest.fixture(scope="session")
def device(request, adapter):
    if request.config.getoption("--minimal"):
        return request.getfixturevalue("minimal_device")
    return open_test_device(adapter)


@pytest.fixture(scope="session")
def minimal_device(adapter):
    """Return a device with WebGPU's minimum limits: no subgroups, no f16, 8 bindings, 16 KiB of workgroup memory."""
    return open_test_device(adapter, minimal=True)


@pytest.fixture(scope="session")
def get_model_file(tmp_path_factory):
    """Return a function that writes a GGUF file with random weights, or only its header if `sparse` is set."""
    return partial(workloads.ensure_model_file, tmp_path_factory.mktemp("models"))


@pytest.fixture
def assert_matches_expected_file(request):
    """Return a function that compares text with a file in tests/expected, which `--regenerate` rewrites."""

    def assert_matches_file(file_name, text):
        path = Path(__file__).parent / "expected" / file_name
        if request.config.getoption("--regenerate"):
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8")

    return assert_matches_file
