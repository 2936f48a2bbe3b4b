"""`--param` and `load(params=)`."""

import numpy as np
import pytest

import gpuplan

FILES = {
    "base": "params:\n  gain: 2\n  twice: 2 * gain\n",
    "blocks": "import: base.yaml\nblocks:\n  scaled(a): a * twice\n",
    "main": """import: [base.yaml, blocks.yaml]
params:
  offsets: [0, 0]
  mode: {one_of: [add, skip], default: add}
graph:
  x: arange(2)
  y: scaled(x) + gain + (offsets[1] if mode == 'add' else 0)
outputs: [y]
""",
}


@pytest.fixture
def spec_path(tmp_path):
    for name, text in FILES.items():
        (tmp_path / f"{name}.yaml").write_text(f"spec: 1\n{text}")
    return tmp_path / "main.yaml"


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (None, [2, 6]),
        ({"gain": np.float32(-0.5)}, [-0.5, -1.5]),
        ({"offsets": (0, 10)}, [12, 16]),
        ({"offsets": np.array([0, 10]), "mode": "skip"}, [2, 6]),
    ],
)
def test_override_reaches_every_use_of_the_param(spec_path, params, expected):
    assert gpuplan.load(spec_path, device="numpy", params=params)()["y"].tolist() == expected


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"gian": 1}, "no param 'gian'. Did you mean 'gain'"),
        ({"x": 1}, "no param 'x'"),
        ({"mode": "other"}, "one of add, skip"),
        ({"gain": float("nan")}, "finite number"),
        ({"gain": object()}, "finite number"),
        ("gain=1", "must be a mapping"),
    ],
)
def test_rejects_invalid_params(spec_path, params, message):
    with pytest.raises(gpuplan.UserError, match=message):
        gpuplan.load(spec_path, device="numpy", params=params)


def test_command_line_parses_numbers_words_and_lists(run_cli, spec_path):
    arguments = ("run", spec_path, "--device", "numpy")
    output = run_cli(*arguments, "--param", "gain=.5", "--param", "offsets=[0, 1e1]", "--param", "mode=add")[1]
    assert "[10.5 11.5]" in output
    for assignment in ("gain", "gain=2**3"):
        status, _, stderr = run_cli(*arguments, "--param", assignment)
        assert status == 2 and "cannot parse --param" in stderr


def test_version_option_prints_the_version(run_cli):
    status, output, _ = run_cli("--version")
    assert status == 0 and output.startswith("gpuplan 0.")
