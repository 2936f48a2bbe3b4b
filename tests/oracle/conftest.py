import os
from pathlib import Path

import pytest

from gpuplan.runtime.devices import load_profile
from tests.support.devices import open_test_device


def get_calibrated_cache_directory():
    """Return the cache of `calibrated_device`, which all workers share. It is separate from that of `device`."""
    return str(Path(os.environ["GPUPLAN_CACHE"]) / "calibrated")


@pytest.fixture(scope="session")
def calibrated_device(request, adapter):
    """Return a device with realistic costs, for tests of real models. A software device gets the bundled ones."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("GPUPLAN_CACHE", get_calibrated_cache_directory())
        return open_test_device(adapter, request.config.getoption("--minimal"), load_profile("llvmpipe").costs)


@pytest.fixture
def calibrated_cache(calibrated_device, monkeypatch):
    """Give subprocesses the profile of `calibrated_device`, so that they share plans and compiled shaders."""
    monkeypatch.setenv("GPUPLAN_CACHE", get_calibrated_cache_directory())
