"""The forms of `--input`."""

import numpy as np
import pytest

from gpuplan.inputs.array_files import read_inputs
from specs.support.errors import UserError
from tests.support.spec_helpers import write_spec


def test_command_line_takes_complex_files_and_numbers(run_cli, tmp_path):
    text = "inputs:\n  z: c64[N]\n  w: c64\n  n: i32\n  x: f32\ngraph:\n  y: z * w + x * (n % 10)\noutputs: [y]"
    arguments = ["run", write_spec(tmp_path, text), "--device", "numpy", "--output", tmp_path / "y.npy"]
    arguments += [word for value in ("w=2j", "n=2147483647", "x=-1e2") for word in ("--input", value)]
    np.save(tmp_path / "z.npy", [1, 1j, 3])
    assert run_cli(*arguments, "--input", f"z={tmp_path / 'z.npy'}")[0] == 0
    assert np.load(tmp_path / "y.npy").tolist() == [-700 + 2j, -702, -700 + 6j]
    assert "the input z has shape [], but the spec expects [N]" in run_cli(*arguments, "--input", "z=1")[2]


def test_scipy_matrix_file_gives_its_csr_arrays_and_other_formats_are_rejected(tmp_path):
    for name in ("csr", "csc"):
        members = {"data": [2.0], "indices": [1], "indptr": [0, 1], "shape": [1, 2], "_is_array": True}
        np.savez(tmp_path / name, format=name.encode(), **members)
    assert read_inputs([str(tmp_path / "csr.npz")]).keys() == {"data", "indices", "indptr"}
    with pytest.raises(UserError, match="not in CSR format"):
        read_inputs([str(tmp_path / "csc.npz")])
