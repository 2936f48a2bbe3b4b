import weakref

import numpy as np
import pytest
from PIL import Image

import gpuplan
from gpuplan.inputs import array_files
from specs.support.errors import UserError


def load_spec(directory, device, input_declarations, **expressions):
    path = directory / f"{'-'.join(expressions)}.yaml"
    lines = "".join(f"  {name}: {expression}\n" for name, expression in expressions.items())
    path.write_text(f"spec: 1\ninputs: {input_declarations}\ngraph:\n{lines}outputs: [{', '.join(expressions)}]")
    return gpuplan.load(path, device=device)


@pytest.fixture(params=["device", "numpy"])
def target_device(request):
    return request.getfixturevalue("device") if request.param == "device" else "numpy"


@pytest.mark.parametrize("length", [0, 1, 101])
def test_device_outputs_are_immutable_and_reusable_as_inputs(tmp_path, target_device, length):
    step_model = load_spec(
        tmp_path, target_device, '{x: "f32[N]"}', y="x * 2 + 1", column="y[:, None]", identity="x", is_large="x > 9"
    )
    sum_model = load_spec(
        tmp_path, target_device, '{a: "f32[N]", b: "f32[N]", mask: "bool[N]"}', total="sum(where(mask, a + b, 0))"
    )
    initial_values = np.arange(length, dtype=np.float64)
    x, saved_columns = step_model.to_device(initial_values), {}
    for iteration in range(1, 9):
        results = step_model.on_device(x=x)
        x = results["y"]
        if iteration % 3 == 0:
            saved_columns[iteration] = results["column"]
    for iteration, column in saved_columns.items():
        np.testing.assert_array_equal(np.asarray(column), (initial_values[:, None] + 1) * 2**iteration - 1)
    assert float(sum_model.on_device(a=x, b=x, mask=results["is_large"])["total"]) == 2 * np.sum(
        (initial_values + 1) * 256 - 1
    )
    np.testing.assert_array_equal(step_model(x=x)["identity"], (initial_values + 1) * 256 - 1)
    step_model.wait()


def test_feedback_loop_is_zero_copy_and_frees_unreferenced_buffers(tmp_path, device, monkeypatch):
    step_model = load_spec(tmp_path, device, '{x: "f32[N]"}', y="x + 1")
    x = step_model.to_device([1.0, 2, 3])
    first_buffer = weakref.ref(x.pooled_buffer.buffer)
    for _ in range(4):
        x = step_model.on_device(x=x)["y"]
    assert first_buffer() is None
    with monkeypatch.context() as patch:
        for owner, name in [
            (device.gpu, "create_buffer"),
            (device.gpu, "bind_dispatch"),
            (device.gpu.queue, "write_buffer"),
        ]:
            patch.setattr(owner, name, None)
        patch.setattr(device.gpu.queue, "copy_buffers", None)
        for _ in range(196):
            x = step_model.on_device(x=x)["y"]
    assert np.asarray(x).tolist() == [201, 202, 203]


def test_short_runs_share_a_submission_and_keep_their_own_inputs_and_errors(tmp_path, device, monkeypatch):
    monkeypatch.setattr("executors.webgpu.native.MAX_DEFERRED_US", np.inf)
    model = load_spec(tmp_path, device, '{x: "f32[3]", index: i32}', y="x[index]")
    x, indices = model.to_device([5.0, 6, 7]), [model.to_device(index) for index in range(4)]
    first_submission_index = device.gpu.queue.submit()
    results = [model.on_device(x=x, index=index)["y"] for index in indices]
    device.gpu.queue.discard_commands()
    assert device.gpu.queue.submit() == first_submission_index + 1
    results += [model.on_device(x=x, index=index)["y"] for index in range(3)]  # these are written to one buffer
    with pytest.raises(UserError, match="index 3, for an axis of length 3"):
        float(results.pop(3))
    assert list(map(float, results)) == [5, 6, 7] * 2


def test_inputs_with_different_dtype_or_device_are_converted_and_validated(tmp_path, device, minimal_device):
    model = load_spec(tmp_path, device, '{x: "f32[N]", ids: "i32[M]"}', y="x[ids]")
    other_model = load_spec(tmp_path, minimal_device, '{x: "f32[N]"}', z="x")
    assert model(x=model.to_device([5, 6]), ids=other_model.to_device([1, 0]))["y"].tolist() == [6, 5]
    with pytest.raises(UserError, match="index 2, for an axis of length 2"):
        np.asarray(model.on_device(x=[5, 6], ids=model.to_device([1, 2]))["y"])
    with pytest.raises(UserError, match="cannot represent the value 4294967296"):
        model.to_device([2**32])


@pytest.mark.parametrize(
    ("values", "pixels"),
    [
        (np.array([[0, 0.2, np.nan, 1]], np.float32), [[0, 51, 0, 255]]),
        (np.array([[[1, 2, 3]]], np.int32), [[[1, 2, 3]]]),
        (np.array([[True], [False]]), [[255], [0]]),
        (np.array([[-1, 0, 4]], np.float32), [[0, 51, 255]]),
    ],
)
def test_output_is_saved_as_image(tmp_path, values, pixels):
    array_files.write_outputs(tmp_path / "out.PNG", {"y": values})
    assert np.asarray(Image.open(tmp_path / "out.PNG")).tolist() == pixels


def test_rejects_saving_non_image_shape_as_image(tmp_path):
    with pytest.raises(UserError, match=r"image output y must have shape .* got \[3\]"):
        array_files.write_outputs(tmp_path / "out.png", {"y": np.zeros(3)})
    assert not list(tmp_path.iterdir())
