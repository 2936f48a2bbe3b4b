"""Chunked weight uploads, and dequantization during the upload."""

import gguf
import numpy as np
import pytest
from gguf import quants

from executors.runtime import upload
from planner.compiler import compile_graph
from planner.explain import dequantized_weights
from planner.explain.report import build_report
from planner.layouts.quantization_formats import QUANT_FORMATS
from planner.layouts.storage import get_storage_bytes
from specs.checkpoints.checkpoint import CheckpointTensor
from specs.ir.opcodes import Op
from tests.support.graphs import build_graph, run_plan

GATHER_SPEC = "inputs:\n  ids: i32[N]\ngraph:\n  y: w[ids]\noutputs: [y]"


@pytest.fixture
def unknown_format(monkeypatch):
    """A format that the gguf package decodes and no kernel reads, as after an upgrade of that package."""
    monkeypatch.delitem(QUANT_FORMATS, "TQ2_0")
    monkeypatch.setattr(dequantized_weights, "NATIVE_FORMATS", dequantized_weights.NATIVE_FORMATS - {"TQ2_0"})
    return "TQ2_0"


def test_every_format_that_gguf_decodes_stays_quantized():
    assert {quant_type.name for quant_type in quants._type_traits} - QUANT_FORMATS.keys() == {"BF16"}


def test_q1_0_bits_select_the_sign_of_the_scale(tmp_path):
    (tmp_path / "block").write_bytes(np.float16(1.5).tobytes() + bytes([0b110, *[0] * 14, 0x80]))
    values = CheckpointTensor("w", (128,), "Q1_0", tmp_path / "block", 0, 18).read_values()
    np.testing.assert_array_equal(values, np.where(np.isin(np.arange(128), [1, 2, 127]), 1.5, -1.5))


@pytest.mark.parametrize("weight_format", ["TQ2_0", "MXFP4", "Q3_K", "Q5_0", "IQ2_XS"])
def test_chunked_upload_matches_gguf_dequantization(device, tmp_path, monkeypatch, unknown_format, weight_format):
    graph = build_graph(tmp_path, GATHER_SPEC, {"w": ((11, 768), weight_format)}, N=11)
    (tensor,) = (node.tensor for node in graph.list_nodes() if node.op is Op.WEIGHT)
    expected = gguf.dequantize(tensor.read_raw_bytes(), gguf.GGMLQuantizationType[weight_format]).reshape(11, 768)
    monkeypatch.setattr(upload, "UPLOAD_CHUNK_BYTES", 1200)
    monkeypatch.setattr(upload, "SMALL_COPY_BYTES", 100)
    dequantized_sizes, read_values = [], CheckpointTensor.read_values
    monkeypatch.setattr(
        CheckpointTensor,
        "read_values",
        lambda tensor_slice: dequantized_sizes.append(tensor_slice.shape[0]) or read_values(tensor_slice),
    )
    np.testing.assert_array_equal(run_plan(device, graph, {"ids": np.arange(11)})["y"], expected)
    assert bool(dequantized_sizes) == (weight_format == unknown_format)
    assert max(dequantized_sizes, default=0) <= 2 * upload.BLOCK_ALIGNMENT_ELEMENTS


@pytest.mark.parametrize("weight_format", QUANT_FORMATS)
def test_native_format_device_size_is_close_to_file_size(tmp_path, weight_format):
    (weight,) = (
        node
        for node in build_graph(tmp_path, GATHER_SPEC, {"w": ((1024, 2048), weight_format)}, N=1).list_nodes()
        if node.op is Op.WEIGHT
    )
    assert get_storage_bytes(weight) <= (1.1 if QUANT_FORMATS[weight_format].grid else 1.04) * weight.tensor.nbytes


def test_explain_reports_size_of_dequantized_formats(device, tmp_path, unknown_format):
    def build_format_report(weight_format):
        return build_report(
            "test",
            compile_graph(build_graph(tmp_path, GATHER_SPEC, {"w": ((100, 256), weight_format)}, N=1), device.profile),
        )

    report = build_format_report(unknown_format)
    assert report.as_dict()["decoded"] == [{"format": "TQ2_0", "file_bytes": 6600, "device_bytes": 102_400}]
    assert "102 kB of F32: no kernel reads TQ2_0, so 6.6 kB of the file takes 15.5 times" in str(report)
    assert "Dequantized" not in str(build_format_report("Q2_K"))
