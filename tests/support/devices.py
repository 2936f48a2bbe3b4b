"""Opens devices for tests, without the cost of verifying and calibrating a software device."""

from dataclasses import replace

import pytest

from cost_models.profile import CostParameters
from gpuplan.runtime.devices import Device, load_profile
from planner.layouts.quantization_formats import QUANT_FORMATS

# On a software device, shader compilation takes longer than a small test's execution, and grows faster than shader
# size. These costs describe a latency-bound device, for which the planner selects small tiles.
SMALL_SHADER_COSTS = CostParameters(serial=1, launch=100).scale_times(0.1)


def open_test_device(adapter, minimal=False, software_costs=SMALL_SHADER_COSTS):
    """Open and briefly calibrate a device. A software device has its subgroups measured, but gets `software_costs`.

    With constant costs, all processes generate the same shaders, and share them through the driver's cache. The device
    is not verified, since an exclusion would hide a faulty kernel from the tests.
    """
    device = Device(adapter, minimal)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(
            "gpuplan.runtime.devices.verify_device",
            lambda _gpu, profile, _: (replace(profile, verified_formats=frozenset(QUANT_FORMATS)), []),
        )
        if adapter.adapter_type == "CPU":
            monkeypatch.setattr(
                "gpuplan.runtime.devices.measure_costs", lambda profile, *_: replace(profile, costs=software_costs)
            )
            monkeypatch.setattr("gpuplan.runtime.devices.measure_host_link", lambda *_: load_profile("llvmpipe").link)
        device.calibrate(seconds=0)
    return device
