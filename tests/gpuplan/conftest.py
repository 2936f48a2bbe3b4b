import sys

import pytest

from gpuplan import cli


@pytest.fixture(params=["wgpu", "numpy"])
def any_device(request):
    return request.getfixturevalue("device") if request.param == "wgpu" else "numpy"


@pytest.fixture
def run_cli(device, monkeypatch, capsys):
    """Return a function that runs the CLI in this process on the test device, and returns (status, stdout, stderr)."""
    monkeypatch.setattr("gpuplan.runtime.devices._get_shared_device", lambda _: device)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpuplan", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command
