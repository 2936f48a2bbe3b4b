"""Convolution, pooling and stencils, against loops over the window in NumPy."""

import itertools

import numpy as np
import pytest

from gpuplan.runtime.devices import load_profile
from planner.compiler import compile_graph
from tests.support.graphs import assert_close, build_graph, run_plan, run_reference
from tests.support.tile_forcing import generate_variant_hints


def build_graph_and_inputs(directory, expression, **shapes):
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    declarations = "".join(f"  {name}: f32{list(shape)}\n" for name, shape in shapes.items())
    return build_graph(
        directory, f"inputs:\n{declarations}graph:\n  y: {expression}\noutputs: [y]", imports="nn, conv"
    ), inputs


def generate_window_taps(x, window_shape, stride, padding, dilation, pad_value=0.0):
    """Yield each position in the window, with the input value that every output element reads at that position."""
    padded_x = np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=pad_value)
    for tap_position in itertools.product(*map(range, window_shape)):
        axes = zip(tap_position, window_shape, stride, dilation, padded_x.shape[1:], strict=False)
        slices = [
            slice(offset * axis_dilation, axis_length - (window_length - 1 - offset) * axis_dilation, axis_stride)
            for offset, window_length, axis_stride, axis_dilation, axis_length in axes
        ]
        yield tap_position, padded_x[:, *slices]


def compute_reference_convolution(x, w, stride, padding, dilation, groups):
    total = 0
    for tap_position, tap_values in generate_window_taps(x, w.shape[2:], stride, padding, dilation):
        pairs = zip(np.split(tap_values, groups, -1), np.split(w[:, :, *tap_position], groups), strict=True)
        total = total + np.concatenate([group_values @ filters.T for group_values, filters in pairs], -1)
    return total


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride", "padding", "dilation", "groups"),
    [
        ((2, 7, 11, 3), (5, 3, 3, 2), [2, 1], [[1, 1], [0, 3]], [1, 2], 1),
        ((1, 1, 1, 8), (1, 8, 3, 3), [1, 1], [[1, 1], [1, 1]], [1, 1], 1),
        ((0, 5, 5, 8), (3, 8, 3, 3), [1, 1], [[1, 1], [1, 1]], [1, 1], 1),
        ((1, 5, 7, 16), (7, 16, 1, 1), [2, 3], [[0, 0], [0, 0]], [1, 1], 1),
        ((1, 5, 7, 24), (27, 8, 3, 3), [1, 1], [[1, 1], [1, 1]], [1, 1], 3),
        ((2, 5, 7, 5), (5, 1, 3, 3), [1, 2], [[2, 2], [1, 1]], [2, 1], 5),
        ((1, 5, 3, 3), (6, 1, 2, 2), [1, 1], [[0, 0], [0, 0]], [1, 1], 3),
        ((3, 13, 8), (4, 4, 3), [2], [[4, 0]], [2], 2),
    ],
)
def test_convolution_matches_numpy(device, tmp_path, x_shape, w_shape, stride, padding, dilation, groups):
    settings = [setting if len(x_shape) == 4 else setting[0] for setting in (stride, padding, dilation)]
    expression = f"conv{len(x_shape) - 2}d(x, w, b, {', '.join(map(str, settings))}, {groups})"
    graph, inputs = build_graph_and_inputs(tmp_path, expression, x=x_shape, w=w_shape, b=w_shape[:1])
    expected = {
        "y": compute_reference_convolution(inputs["x"], inputs["w"], stride, padding, dilation, groups) + inputs["b"]
    }
    assert_close(run_reference(graph, inputs), expected)
    assert_close(run_plan(device, graph, inputs), expected)


@pytest.mark.slow
@pytest.mark.parametrize("device_fixture", ["device", "minimal_device"])
def test_matmul_kernels_read_padding_as_zeros(request, device_fixture, tmp_path):
    device = request.getfixturevalue(device_fixture)
    graph, inputs = build_graph_and_inputs(
        tmp_path, "relu(conv2d(x, w, stride=2, padding=1))", x=(2, 7, 5, 8), w=(11, 8, 3, 3)
    )
    expected = {
        "y": np.maximum(compute_reference_convolution(inputs["x"], inputs["w"], (2, 2), [(1, 1)] * 2, (1, 1), 1), 0)
    }
    for hint in generate_variant_hints(device, graph, "y"):
        assert_close(run_plan(device, graph, inputs, hint), expected, message=hint)


@pytest.mark.parametrize(
    ("expression", "x_shape", "window"),
    [
        ("max_pool2d(x - 9, 3, 2, 1) + 9", (2, 7, 5, 3), ((3, 3), (2, 2), [(1, 1)] * 2, (1, 1))),
        ("max_pool1d(x, 2, padding=1, dilation=3)", (1, 11, 1), ((2,), (2,), [(1, 1)], (3,))),
        ("avg_pool2d(x, [2, 3])", (1, 5, 7, 8), ((2, 3), (2, 3), [(0, 0)] * 2, (1, 1))),
        ("avg_pool1d(x, 5, 1, 2)", (3, 1, 2), ((5,), (1,), [(2, 2)], (1,))),
        ("max_pool2d(x, 2)", (0, 2, 2, 1), ((2, 2), (2, 2), [(0, 0)] * 2, (1, 1))),
    ],
)
def test_pooling_matches_numpy(device, tmp_path, expression, x_shape, window):
    graph, inputs = build_graph_and_inputs(tmp_path, expression, x=x_shape)
    reduce_function, pad_value = (np.max, -np.inf) if expression.startswith("max") else (np.mean, 0)
    expected = {
        "y": reduce_function(
            [tap_values for _, tap_values in generate_window_taps(inputs["x"], *window, pad_value)], axis=0
        )
    }
    assert_close(run_plan(device, graph, inputs), expected)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad_wider_than_input_matches_numpy(device, tmp_path, mode):
    widths = [[2, 1], [7, 8], [0, 3]]
    graph, inputs = build_graph_and_inputs(tmp_path, f"pad(x, {widths}, '{mode}')", x=(1, 3, 2))
    assert_close(run_plan(device, graph, inputs), {"y": np.pad(inputs["x"], widths, mode)}, 0)


@pytest.mark.parametrize(
    "expression",
    [
        "relu(conv2d(x, w, padding=1) + x)",
        "max_pool2d(x, 3, 2, 1)",
        "mean(sliding_window_view(pad(x[0], 1, 'wrap'), [3, 3, 3]), axis=[3, 4, 5])",
    ],
)
def test_window_expression_is_one_kernel_without_intermediates(tmp_path, expression):
    graph, _ = build_graph_and_inputs(tmp_path, expression, x=(1, 56, 56, 64), w=(64, 64, 3, 3))
    plan = compile_graph(graph, load_profile("h100"))
    assert len(plan.dispatches) == 1
    assert max(buffer.bytes for buffer in plan.buffers) == 4 * graph.inputs["x"].size
