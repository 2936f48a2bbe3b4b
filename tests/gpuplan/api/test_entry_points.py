import numpy as np
import pytest

import gpuplan
from specs.support.errors import SpecError

SPEC = """spec: 1
checkpoint:
  gguf: {ignore: blk.*}
weights:
  table: {shape: [1024, 256], gguf: token_embd.weight}
  gain: {shape: [256], gguf: output_norm.weight}
inputs:
  ids: i32[N]
graph:
  code: table[ids] * gain
  total: sum(code, axis=-1)
outputs: [code]
entry_points:
  decode:
    inputs:
      code: f32[M, 256]
    graph:
      rows: table[astype(total > 0, i32)] * gain
    outputs: [rows, total]
  absent:
    when: shape is not null
    params:
      shape: {gguf: vision.weight.shape, default: null}
    outputs: [code]
"""


def test_entry_points_replace_definitions_and_share_weights(tmp_path, device, get_model_file):
    (path := tmp_path / "spec.yaml").write_text(SPEC)
    model = gpuplan.load(get_model_file("tiny", "f16"), path, device, "exact")
    assert list(model.entry_points) == ["decode"]
    code = model(ids=[0, 1])["code"]
    weights = dict(model.executable_cache.session._weights)
    outputs = model.entry_points["decode"](code=np.stack([abs(code[0]), -abs(code[0])]))
    np.testing.assert_array_equal(outputs["rows"], code[::-1])
    np.testing.assert_allclose(outputs["total"], abs(code[0]).sum() * np.array([1, -1]), rtol=1e-5)
    assert model.entry_points["decode"].executable_cache.session._weights == weights


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[rows, total]", "[row]", "'row' is not defined"),
        ("rows: table", "gain: rows\n      rows: table", "circular definition"),
        ("inputs:\n  ids: i32[N]", "state:\n  ids: {type: i32, next: ids}", "cannot read the state 'ids'"),
    ],
)
def test_rejects_invalid_entry_points(tmp_path, old, new, message):
    (path := tmp_path / "spec.yaml").write_text(SPEC.replace(old, new))
    with pytest.raises(SpecError, match=message):
        gpuplan.load(path, device="numpy")


def test_entry_point_includes_a_part_whose_params_can_be_overridden(tmp_path):
    part = "spec: 1\nimport: [nn]\nparams: {gain: 2, shift: 0}\ngraph:\n  y: relu(x) * gain + shift\n"
    entry_points = "entry_points:\n  scale: {include: [part.yaml], params: {shift: 1}, outputs: [y]}\n"
    (tmp_path / "part.yaml").write_text(part)
    (path := tmp_path / "spec.yaml").write_text(f"spec: 1\ninputs:\n  x: f32[2]\noutputs: [x]\n{entry_points}")
    for params, expected in (({}, [1, 7]), ({"gain": 10}, [1, 31])):
        entry_point = gpuplan.load(path, device="numpy", params=params).entry_points["scale"]
        assert entry_point(x=[-3, 3])["y"].tolist() == expected
