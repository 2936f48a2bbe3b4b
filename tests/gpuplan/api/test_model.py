import numpy as np
import pytest

import gpuplan
from executors.webgpu.native import CopyCommand
from gpuplan.runtime import plan_cache
from specs.support.errors import DeviceError, UserError

SPEC = """spec: 1
inputs:
  table: f32[N, 2]
  ids: i32[M]
  keep: bool[M]
state:
  total: {type: "f32[2]", next: "total + sum(rows, axis=0)"}
graph:
  rows: where(keep[:, None], table[ids], 0)
  before: total
  dropped: ~keep
outputs: [rows, before, dropped, ids]
"""
VALID_INPUTS = {"table": [[1, 2], [3, 4]], "ids": np.array([1, -2], np.int64), "keep": [True, False]}


@pytest.fixture(params=["device", "numpy"])
def model(request, tmp_path):
    (tmp_path / "spec.yaml").write_text(SPEC)
    device = request.getfixturevalue("device") if request.param == "device" else "numpy"
    return gpuplan.load(tmp_path / "spec.yaml", device=device)


def test_state_persists_between_calls_of_any_size(model):
    first_outputs = model(**VALID_INPUTS)
    assert {name: (array.tolist(), array.dtype.name) for name, array in first_outputs.items()} == {
        "rows": ([[3, 4], [0, 0]], "float32"),
        "before": ([0, 0], "float32"),
        "dropped": ([False, True], "bool"),
        "ids": ([1, -2], "int32"),
    }
    assert model(table=[[10, 20]], ids=[0], keep=[True])["before"].tolist() == [3, 4]
    assert model(**VALID_INPUTS)["before"].tolist() == [13, 24]


@pytest.mark.parametrize(
    ("input_overrides", "message"),
    [
        ({"ids": [1, 2]}, "index 2, for an axis of length 2"),
        ({"ids": [1, 2**40]}, "cannot represent the value 1099511627776"),
        ({"ids": [1, 0.5]}, "cannot represent the value 0.5"),
        ({"table": [[1e300, 0]]}, "cannot represent"),
        ({"ids": [1]}, "M is 1 in the input ids, but 2 in keep"),
        ({"table": [[1, 2, 3]]}, r"expects \[1, 2\]"),
        ({"table": [["a", "b"]]}, "must contain real numbers"),
        ({"tabel": 1}, "Did you mean 'table'"),
    ],
)
def test_rejects_invalid_inputs(model, input_overrides, message):
    with pytest.raises(UserError, match=message):
        model(**VALID_INPUTS | input_overrides)


@pytest.mark.slow
def test_cached_plan_is_reused_unless_corrupted(get_model_file, device, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPLAN_CACHE", str(tmp_path))
    monkeypatch.setattr(plan_cache, "MIN_CACHED_PLANNING_MS", 0)

    def compute_logits(**settings):
        return gpuplan.load(get_model_file("tiny", "q8_0"), device=device, **settings).logits([5])

    expected_logits = compute_logits()
    (path,) = (tmp_path / "plans").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    np.testing.assert_array_equal(compute_logits(), expected_logits)
    assert not np.array_equal(compute_logits(precision="exact"), expected_logits)
    monkeypatch.delattr("planner.compiler.compile_graph")
    np.testing.assert_array_equal(compute_logits(), expected_logits)


def test_device_stays_usable_after_errors(device):
    gpu = device.gpu
    small_buffer, large_buffer = gpu.create_buffer(16), gpu.create_buffer(64)
    gpu.queue.copy_buffers([CopyCommand(small_buffer, large_buffer, 64)])
    with pytest.raises(DeviceError):
        gpu.queue.submit()
    with pytest.raises(DeviceError, match="could not allocate"):
        gpu.create_buffer(1 << 50)
    gpu.queue.write_buffer(small_buffer, np.arange(4, dtype=np.int32))
    assert gpu.read_buffer(small_buffer).view(np.int32).tolist() == [0, 1, 2, 3]


def test_failed_readback_raises_device_error(device):
    readback_buffer = device.gpu.create_staging_buffer(16)
    with pytest.raises(DeviceError, match="lost"):
        device.gpu.queue.submit()
        readback_buffer.map_async()
        readback_buffer.buffer.destroy()
        with readback_buffer.map_array():
            pass
