"""`lora=` on a quantized model. tests/oracle/test_adapters.py compares the logits with peft and llama.cpp."""

import json

import numpy as np
import pytest

import gpuplan
from gpuplan.offline.job import BatchConfig, run_offline_batch
from gpuplan.offline.worker import RequestDefaults
from gpuplan.runtime.devices import load_profile
from gpuplan.runtime.plan_cache import compute_graph_digest
from planner.compiler import CompileOptions, compile_graph
from specs.checkpoints.loader import open_checkpoint
from specs.support.errors import UserError
from tests.support.files.adapters import generate_gguf_factors, write_gguf_adapter, write_peft_adapter

TOKEN_IDS = [5, 900, 17]
QUERY = "model.layers.1.self_attn.q_proj"
RNG = np.random.default_rng(0)
QUERY_FACTORS = {
    f"{QUERY}.lora_A.weight": RNG.standard_normal((4, 256), np.float32),
    f"{QUERY}.lora_B.weight": RNG.standard_normal((256, 4), np.float32),
}


@pytest.fixture
def model_path(get_model_file):
    return get_model_file("tiny", "q4_k_m")


@pytest.mark.slow
@pytest.mark.parametrize("shape_name", ["tiny", "tiny-moe"])
def test_adapted_weights_stay_quantized_and_give_the_merged_logits(device, get_model_file, tmp_path, shape_name):
    path = get_model_file(shape_name, "q4_k_m")
    checkpoint = open_checkpoint(path)
    names = [name for name, tensor in checkpoint.tensors.items() if tensor.format != "F32" and "blk.0" not in name]
    adapter = write_gguf_adapter(tmp_path / "a.gguf", generate_gguf_factors(checkpoint, names), checkpoint.architecture)
    base_model, model = gpuplan.load(path, device="numpy"), gpuplan.load(path, device="numpy", lora=adapter)
    expected = model.logits(TOKEN_IDS)
    assert np.abs(expected - base_model.logits(TOKEN_IDS)).max() > 0.1
    actual = gpuplan.load(path, device=device, precision="exact", lora=adapter).logits(TOKEN_IDS)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    base_plan, plan = (
        compile_graph(loaded_model.create_workload().graph, load_profile("h100"))
        for loaded_model in (base_model, model)
    )
    assert {buffer.key for buffer in plan.buffers if buffer.repack} == {
        buffer.key for buffer in base_plan.buffers if buffer.repack
    }


def test_peft_update_is_scaled_and_interleaved_for_gguf(model_path, tmp_path):
    settings = {"use_rslora": True, "r": 2, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"proj": 1, r"1\..*": 6}}
    model = gpuplan.load(model_path, lora=write_peft_adapter(tmp_path, QUERY_FACTORS, **settings))
    tensor = model.checkpoint.tensors["blk.1.attn_q.weight"]
    down, up = QUERY_FACTORS.values()
    rows = [64 * head + 32 * half + pair for head in range(4) for pair in range(32) for half in range(2)]
    np.testing.assert_allclose(
        tensor.read_values() - tensor.factors.base.read_values(), 3 * (up @ down)[rows], atol=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "the setting use_dora = True is not supported"),
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"a_later_setting": 2}, "a_later_setting"),
        ({"r": 16}, r"the rank 16, but its matrix A has shape \[4, 256\]"),
        ({"lora_alpha": "8"}, "lora_alpha must be a finite number"),
        ({"alpha_pattern": {"(": 1}}, "invalid pattern"),
    ],
)
def test_rejects_unsupported_peft_setting_by_name(model_path, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        gpuplan.load(model_path, lora=write_peft_adapter(tmp_path, QUERY_FACTORS, **settings))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (
            {name.replace(".1.", ".2."): values for name, values in QUERY_FACTORS.items()},
            "layers.2.* matches no weight",
        ),
        (QUERY_FACTORS | {f"{QUERY}.lora_magnitude_vector": np.ones(256, np.float32)}, "magnitude.* matches no weight"),
        ({name.replace("q_", "k_"): values for name, values in QUERY_FACTORS.items()}, r"has shape \[128, 256\]"),
        (QUERY_FACTORS | {f"{QUERY}.lora_B.weight": np.ones((256, 3), np.float32)}, "cannot be multiplied"),
        (QUERY_FACTORS | {f"{QUERY}.lora_B.weight": np.ones((250, 4), np.float32)}, r"of shape \[250, 256\]"),
        (QUERY_FACTORS | {"model.norm.weight": np.ones(256, np.float32)}, "cannot replace a GGUF tensor"),
        (dict([*QUERY_FACTORS.items()][:1]), "has no matrix B"),
        ({}, "has no LoRA matrices"),
    ],
)
def test_rejects_tensors_that_do_not_fit_the_model(model_path, tmp_path, tensors, message):
    with pytest.raises(UserError, match=message):
        gpuplan.load(model_path, lora=write_peft_adapter(tmp_path, tensors))


def test_rejects_files_that_are_not_an_adapter_for_the_model(model_path, tmp_path):
    factors = generate_gguf_factors(open_checkpoint(model_path), ["blk.0.attn_q.weight"])
    for adapter, message in (
        (tmp_path / "absent", "No such file or directory"),
        (tmp_path, "adapter_config.json"),
        (model_path, "is not a LoRA adapter"),
        (write_gguf_adapter(tmp_path / "a.gguf", factors, "qwen3"), "for the architecture 'qwen3', not 'llama'"),
    ):
        with pytest.raises(UserError, match=message):
            gpuplan.load(model_path, lora=adapter)


def test_plan_cache_key_covers_the_adapter_and_its_scale(model_path, tmp_path):
    def compute_key(adapter):
        return compute_graph_digest(gpuplan.load(model_path, lora=adapter).create_workload().graph, CompileOptions())

    keys = [compute_key(write_peft_adapter(tmp_path, QUERY_FACTORS, lora_alpha=alpha)) for alpha in (8, 8, 9)]
    assert keys[0] == keys[1] and len({*keys, compute_key(None)}) == 3


def test_batch_job_does_not_resume_with_another_adapter(model_path, tmp_path):
    (requests_path := tmp_path / "requests.jsonl").write_text(json.dumps({"prompt": "a"}))

    def run_job(adapter):
        config = BatchConfig(
            {"source": model_path, "device": "numpy", "lora": adapter}, RequestDefaults(1, 0, 0, True), 1
        )
        return run_offline_batch(config, requests_path, tmp_path / "results.jsonl")

    adapter = write_peft_adapter(tmp_path / "first", QUERY_FACTORS)
    assert (run_job(adapter).written_row_count, run_job(adapter).previous_row_count) == (1, 1)
    other_factors = {name: -values for name, values in QUERY_FACTORS.items()}
    for other_adapter in (
        None,
        write_peft_adapter(tmp_path / "alpha", QUERY_FACTORS, lora_alpha=9),
        write_peft_adapter(tmp_path / "values", other_factors),
    ):
        with pytest.raises(UserError, match="weights"):
            run_job(other_adapter)
