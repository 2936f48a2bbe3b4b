"""Real models through wgpu, against transformers in f32. Needs the hub, and llama.cpp's tools on PATH.

Run with -s to see the divergences.
"""

import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers

import gpuplan
from benchmarks.convert import convert_to_gguf

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
QUANTIZATIONS = ["Q8_0", "Q4_K_M"]
PROSE = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
TOKEN_COUNT = 256
# Float arithmetic is slow on a software device, so its tests take a prefix that ends in the cache's second page.
FLOAT_TOKEN_COUNT = int(os.environ.get("GPUPLAN_TEST_TOKENS", "80"))
DECODED_TOKEN_COUNT = 24
KL_BOUNDS = {"auto": 1e-4, "exact": 1e-6}
SCORED_BY_LLAMA_CPP = slice(TOKEN_COUNT // 2, TOKEN_COUNT - 1)


def compute_mean_kl(expected, actual):
    p, q = (torch.from_numpy(logits).double().log_softmax(-1) for logits in (expected, actual))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def run_command(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", errors="replace")
    assert result.returncode == 0, result.stderr
    return result.stdout


@cache
def tokenize_prose(repo):
    token_ids = transformers.AutoTokenizer.from_pretrained(repo)(PROSE, add_special_tokens=False).input_ids
    assert len(token_ids) >= TOKEN_COUNT
    return token_ids[:TOKEN_COUNT]


@cache
def compute_expected_logits(repo, f32_path=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    with torch.no_grad():
        if f32_path:
            copy_llama_weights(f32_path, model)
        return model(torch.tensor([tokenize_prose(repo)])).logits[0].numpy()


def copy_llama_weights(f32_path, model):
    """Load `f32_path` into `model`. llama.cpp dequantizes and reads it, so the oracle shares no code with gpuplan."""
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(f32_path).tensors}
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = torch.tensor(tensors.pop(name_map.get_name(name, (".weight",))))
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, model.config.head_dim // 2, 2, values.shape[1]).transpose(1, 2)
        parameter.copy_(values.reshape(parameter.shape))
    assert not tensors


def measure_llama_cpp_kl(gguf_path, f32_path, directory):
    text_path, baseline_path = directory / "prose.txt", directory / "base.kld"
    text_path.write_text(PROSE * 2, encoding="utf-8")  # llama-perplexity requires two contexts of text
    options = [
        "-f",
        text_path,
        "-c",
        TOKEN_COUNT,
        "-b",
        TOKEN_COUNT,
        "--chunks",
        1,
        "-dev",
        "none",
        "-t",
        1,  # its threads spin at barriers, so a second one is slow beside another test
        "--no-warmup",
    ]
    run_command("llama-perplexity", "-m", f32_path, *options, "--kl-divergence-base", baseline_path)
    # The token ids follow a magic number and three counts.
    assert np.fromfile(baseline_path, "<i4", TOKEN_COUNT, offset=20).tolist() == tokenize_prose(SMOLLM)
    # A BLAS build computes batches of 32 or more in f32. Smaller batches use llama.cpp's int8 kernels.
    options += ["-ub", 16]
    report = run_command(
        "llama-perplexity", "-m", gguf_path, *options, "--kl-divergence-base", baseline_path, "--kl-divergence"
    )
    return float(re.search(r"Mean\s+KLD:\s+(\S+)", report)[1])


@pytest.fixture(scope="module")
def quantized_files(tmp_path_factory):
    """Map each quantization to the paths of SmolLM2's GGUF file and of that file requantized to F32."""
    directory = tmp_path_factory.mktemp("gguf")
    convert_to_gguf(SMOLLM, directory / "f16.gguf")
    paths = {
        quantization: (directory / f"{quantization}.gguf", directory / f"{quantization}-f32.gguf")
        for quantization in QUANTIZATIONS
    }
    for quantization, (gguf_path, f32_path) in paths.items():
        run_command("llama-quantize", directory / "f16.gguf", gguf_path, quantization, 2)
        run_command("llama-quantize", "--allow-requantize", gguf_path, f32_path, "F32", 2)
    yield paths
    for gguf_path in directory.iterdir():
        gguf_path.unlink()


def assert_within_kl_bound(device, source, precision, token_ids, expected_logits):
    model = gpuplan.load(source, device=device, precision=precision, context=TOKEN_COUNT)
    prefill_logits = model.logits(token_ids[:FLOAT_TOKEN_COUNT])
    decode_logits = model.logits(token_ids[:DECODED_TOKEN_COUNT], chunk_size=1)
    prefill_kl = compute_mean_kl(expected_logits[:FLOAT_TOKEN_COUNT], prefill_logits)
    decode_kl = compute_mean_kl(prefill_logits[:DECODED_TOKEN_COUNT], decode_logits)
    print(f"{Path(source).name}, {precision}: mean KL {prefill_kl:.2e}; decode from prefill {decode_kl:.2e}")
    assert prefill_kl <= KL_BOUNDS[precision]
    assert decode_kl <= KL_BOUNDS[precision]


@pytest.mark.parametrize("precision", KL_BOUNDS)
@pytest.mark.parametrize("repo", [SMOLLM, GPT2])
def test_float_weights_stay_within_kl_bound(calibrated_device, repo, precision):
    assert_within_kl_bound(calibrated_device, repo, precision, tokenize_prose(repo), compute_expected_logits(repo))


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_exact_precision_with_quantized_weights_stays_within_kl_bound(calibrated_device, quantized_files, quantization):
    gguf_path, f32_path = quantized_files[quantization]
    expected_logits = compute_expected_logits(SMOLLM, f32_path)
    assert_within_kl_bound(calibrated_device, gguf_path, "exact", tokenize_prose(SMOLLM), expected_logits)


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_auto_precision_kl_does_not_exceed_llama_cpp(calibrated_device, quantized_files, quantization, tmp_path):
    gguf_path, f32_path = quantized_files[quantization]
    expected = compute_expected_logits(SMOLLM, f32_path)
    model = gpuplan.load(gguf_path, device=calibrated_device, context=TOKEN_COUNT)
    prefill_logits = model.logits(tokenize_prose(SMOLLM))
    decode_logits = model.logits(tokenize_prose(SMOLLM)[:DECODED_TOKEN_COUNT], chunk_size=1)
    prefill_kl = compute_mean_kl(expected[SCORED_BY_LLAMA_CPP], prefill_logits[SCORED_BY_LLAMA_CPP])
    decode_kl = compute_mean_kl(prefill_logits[:DECODED_TOKEN_COUNT], decode_logits)
    llama_cpp_kl = measure_llama_cpp_kl(gguf_path, f32_path, tmp_path)
    print(
        f"{quantization}, auto: mean KL {prefill_kl:.2e}; decode from prefill {decode_kl:.2e}; "
        f"llama.cpp {llama_cpp_kl:.2e}"
    )
    assert prefill_kl <= llama_cpp_kl
    assert decode_kl <= llama_cpp_kl


@pytest.mark.usefixtures("calibrated_cache")
@pytest.mark.parametrize("source", [SMOLLM, *QUANTIZATIONS])
def test_run_command_generates_expected_answer(quantized_files, source, request):
    model = quantized_files[source][0] if source in quantized_files else source
    device_name = request.config.getoption("--device")
    arguments = [
        "-p",
        "What is the capital of France?",
        "--temp",
        0,
        "-n",
        12,
        *(["--device", device_name] if device_name else []),
    ]
    assert "Paris" in run_command(sys.executable, "-m", "gpuplan", "run", model, *arguments)
