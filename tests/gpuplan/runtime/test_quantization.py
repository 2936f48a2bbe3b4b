from dataclasses import replace

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import gpuplan
from executors.runtime import upload
from gpuplan.api import check_workloads, plan_check
from specs.checkpoints import quantized
from specs.checkpoints.checkpoint import CheckpointTensor
from tests.support.graphs import write_random_tensor

SPEC = """spec: 1
weights:
  plain:   {shape: [40, 64],    hf: plain}
  flipped:  {shape: [40, 64],    hf: flipped.*, transposed: hf}
  both:    {shape: [80, 64],    hf: both}
  stack:   {shape: [3, 8, 64],  hf: stack.#}
  router:  {shape: [3, 64],     hf: router}
  ragged:  {shape: [40, 48],    hf: ragged}
  added:   {shape: [5, 64],     hf: added}
  columns: {shape: [64, 32],    hf: columns}
inputs:
  x: f32[5, 64]
graph:
  products: concatenate([x @ plain.T, x @ flipped[0].T, x @ both[40:].T], axis=1)
  chosen: stack[argmax(x @ router.T, axis=1)]
  others: concatenate([x[:, :48] @ ragged.T, x + added, x @ columns], axis=1)
outputs: [products, chosen, others]
"""
SHAPES = {"plain": (40, 64), "flipped.0": (64, 40), "both": (80, 64), "router": (3, 64), "ragged": (40, 48)}
SHAPES |= {"added": (5, 64), "columns": (64, 32), **{f"stack.{index}": (8, 64) for index in range(3)}}


@pytest.mark.parametrize("target_format", ["q8_0", "q4_0"])
@pytest.mark.parametrize("on_numpy", [False, True])
def test_row_read_matrices_are_quantized_like_gguf_package(device, tmp_path, monkeypatch, target_format, on_numpy):
    rng = np.random.default_rng(0)
    tensors = {name: rng.standard_normal(shape).astype(np.float16) for name, shape in SHAPES.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "test"}')
    (tmp_path / "spec.yaml").write_text(SPEC)
    for module, name, size in (
        (upload, "UPLOAD_CHUNK_BYTES", 500),
        (upload, "SMALL_COPY_BYTES", 100),
        (quantized, "QUANTIZATION_CHUNK_SIZE", 256),
    ):
        monkeypatch.setattr(module, name, size)
    model = gpuplan.load(
        tmp_path, tmp_path / "spec.yaml", "numpy" if on_numpy else device, "exact", quantize=target_format
    )
    x = rng.standard_normal((5, 64), np.float32)
    results = model(x=x)

    def round_trip_matrix(matrix):
        quant_type = gguf.GGMLQuantizationType[target_format.upper()]
        return gguf.dequantize(gguf.quantize(matrix.astype(np.float32), quant_type), quant_type)

    matrices = round_trip_matrix(np.concatenate([tensors["plain"], tensors["flipped.0"].T, tensors["both"][40:]]))
    np.testing.assert_allclose(results["products"], x @ matrices.T, atol=1e-4)
    selected_matrices = np.stack([tensors[f"stack.{index}"] for index in (x @ tensors["router"].T).argmax(axis=1)])
    np.testing.assert_array_equal(results["chosen"], round_trip_matrix(selected_matrices))
    unquantized_outputs = np.hstack([x[:, :48] @ tensors["ragged"].T, x + tensors["added"], x @ tensors["columns"]])
    np.testing.assert_allclose(results["others"], unquantized_outputs, atol=1e-4)
    assert model.checkpoint.tensors["router"].format == "F16"


def test_explain_reads_only_headers_and_lm_head_stays_q8_0(get_model_file, monkeypatch):
    for tensor_class in (CheckpointTensor, quantized.LazyQuantizedTensor):
        monkeypatch.setattr(tensor_class, "read_raw_bytes", lambda tensor: pytest.fail(f"{tensor.name} was read"))
    model = gpuplan.load(get_model_file("tiny", "f16"), quantize="q4_0")
    steps = model.explain(profile="h100").as_dict()["steps"]
    formats = dict(description.split() for step in steps for description in step["weights"])
    assert formats.pop("embedding") == "Q8_0"
    assert {weight_format for name, weight_format in formats.items() if "norm" not in name} == {"Q4_0"}


@pytest.mark.slow
def test_check_compares_with_the_quantized_weights(device, get_model_file):
    model = gpuplan.load(get_model_file("tiny", "f16"), device=device, context=64, quantize="q4_0")
    assert plan_check.check_plan(model, check_workloads.create_check_workload(model, None, 2, {}, {})).mismatch is None


def test_format_without_kernel_support_is_requantized(tmp_path):
    source = write_random_tensor(tmp_path, "w", (4, 512), "IQ3_S")
    tensor = quantized.LazyQuantizedTensor.from_tensor(source, "Q8_0")
    np.testing.assert_array_equal(
        tensor.read_raw_bytes(), gguf.quantize(source.read_values(), gguf.GGMLQuantizationType.Q8_0).ravel()
    )
    last_row = replace(tensor, shape=(512,), offset=tensor.nbytes // 4 * 3, nbytes=tensor.nbytes // 4)
    np.testing.assert_array_equal(last_row.read_values(), tensor.read_values()[3])


def test_already_quantized_weights_are_unchanged_with_notice(get_model_file, capsys):
    path = get_model_file("tiny", "q4_k_m")
    assert gpuplan.load(path, quantize="q8_0").checkpoint == gpuplan.load(path).checkpoint
    assert "nothing is quantized" in capsys.readouterr().err


def test_rejects_unknown_format_and_spec_without_weights(get_model_file, request):
    with pytest.raises(gpuplan.UserError, match="q8_0 or q4_0, got 'q4_k'"):
        gpuplan.load(get_model_file("tiny", "f16"), quantize="q4_k")
    with pytest.raises(gpuplan.UserError, match="no weights to quantize"):
        gpuplan.load(request.config.rootpath / "specs/examples/scores.yaml", quantize="q8_0")
