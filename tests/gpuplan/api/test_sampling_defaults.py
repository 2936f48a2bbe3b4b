"""A checkpoint's sampling defaults apply through every interface, unless the user overrides them."""

import io
import json
from dataclasses import asdict
from unittest import mock

import gguf
import pytest

import gpuplan
from benchmarks.support import synthetic_vocabulary
from gpuplan.diagnostics import bench
from specs.checkpoints import sampling_defaults
from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.sampling_defaults import read_sampling_defaults
from specs.ir.sampling import SamplingParams
from tests.support.stub_models import run_test_server, write_stub_model

MODEL_SAMPLING = SamplingParams(3.5, 7, 0.9, 0.01)
COMMON_OPTIONS = ("--device", "numpy", "--precision", "exact", "--context", 256, "-n", 12)


@pytest.fixture
def model_files(tmp_path):
    add_vocabulary = synthetic_vocabulary.add_vocabulary

    def add_metadata(writer, vocab_size):
        add_vocabulary(writer, vocab_size)
        writer.add_sampling_temp(MODEL_SAMPLING.temperature)
        writer.add_sampling_top_k(MODEL_SAMPLING.top_k)
        writer.add_sampling_top_p(MODEL_SAMPLING.top_p)
        writer.add_sampling_min_p(MODEL_SAMPLING.min_p)
        writer.add_sampling_penalty_repeat(1.1)

    with mock.patch.object(synthetic_vocabulary, "add_vocabulary", add_metadata):
        return write_stub_model(tmp_path)


@pytest.fixture
def model(model_files):
    return gpuplan.load(*model_files, "numpy", "exact", context=256)


def set_default_penalty(monkeypatch):
    """Add a repetition penalty to the stub model's settings, as generation_config.json does. Return its defaults."""
    read_settings = sampling_defaults._read_settings
    monkeypatch.setattr(
        sampling_defaults, "_read_settings", lambda checkpoint: {**read_settings(checkpoint), "repetition_penalty": 0.2}
    )
    return MODEL_SAMPLING.override(repeat_penalty=0.2)


def generate_text(model, sampling, seed=1):
    return "".join(model.generate("Hello", 12, seed=seed, **asdict(sampling)))


@pytest.mark.parametrize(
    ("config", "expected", "ignored_settings"),
    [
        ({"eos_token_id": 2, "top_k": None, "repetition_penalty": 1.0}, SamplingParams(), []),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20.0}, SamplingParams(0.6, 20), []),
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, SamplingParams(0, top_p=0.9), []),
        ({"top_k": -1, "min_p": 0}, SamplingParams(top_k=0, min_p=0), []),
        ({"temperature": 0.7, "repetition_penalty": 1.05}, SamplingParams(0.7, repeat_penalty=1.05), []),
        ({"repetition_penalty": 0, "num_beams": 4}, SamplingParams(), ["repetition_penalty=0", "num_beams=4"]),
        (
            {"temperature": "hot", "top_k": 2.5, "top_p": 7},
            SamplingParams(),
            ["temperature='hot'", "top_k=2.5", "top_p=7"],
        ),
        ({"temperature": float("nan"), "top_k": float("inf")}, SamplingParams(), ["temperature=nan", "top_k=inf"]),
    ],
)
def test_reads_generation_config(tmp_path, config, expected, ignored_settings):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    assert read_sampling_defaults(Checkpoint("hf", tmp_path, "demo", {}, {})) == (expected, ignored_settings)


def test_reads_gguf_metadata_and_reports_ignored_settings_once(model, capsys):
    assert gguf.Keys.General.SAMPLING_PENALTY_REPEAT in model.checkpoint.metadata
    assert model.default_sampling == MODEL_SAMPLING
    generate_text(model, MODEL_SAMPLING)
    assert capsys.readouterr().err.count("not applied: penalty_repeat=1.1.") == 1


@pytest.mark.slow(ids="-0")
@pytest.mark.parametrize("temperature", [None, 0, 0.8])
@pytest.mark.parametrize("interface", ["generate", "run", "chat", "batch", "serve"])
def test_applies_model_defaults_unless_overridden(
    interface, temperature, model, model_files, run_cli, tmp_path, monkeypatch
):
    defaults = set_default_penalty(monkeypatch)
    options = [model_files[0], "--spec", model_files[1], *COMMON_OPTIONS]
    options += [] if temperature is None else ["--temp", temperature]
    if interface == "generate":
        text = "".join(model.generate("Hello", 12, seed=1, temperature=temperature))
    elif interface == "serve":
        with run_test_server(model) as client:
            messages = [{"role": "user", "content": "Hello"}]
            fields = {"max_tokens": 12, "seed": 1, "temperature": temperature}
            text = client.chat.completions.create(model="any", messages=messages, **fields).choices[0].message.content
    elif interface == "batch":
        (tmp_path / "in.jsonl").write_text('{"prompt": "Hello"}\n')
        run_cli("batch", *options, "--input", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
        text = json.loads((tmp_path / "out.jsonl").read_text())["text"]
    else:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
        prompt = ["-p", "Hello"] if interface == "run" else []
        text = run_cli(interface, *options, "--seed", 1, *prompt)[1].removesuffix("\n")
    assert text == generate_text(model, defaults.override(temperature))
    assert (text == generate_text(model, defaults)) == (temperature is None)
    assert text != generate_text(model, defaults.override(temperature, repeat_penalty=1))


def test_bench_ignores_model_defaults(model, monkeypatch):
    monkeypatch.setattr(bench, "WARM_UP_SECONDS", 0)
    with mock.patch.object(model.engine, "add_request", wraps=model.engine.add_request) as add_request:
        list(bench.run_benchmark(model.engine, 0, 2, 0, 1, 1))
    assert {call.args[0].sampling_params for call in add_request.call_args_list} == {
        SamplingParams(0.8, 40, 0.95, 0.05)
    }


@pytest.mark.parametrize("temperature", [None, 2.0])
def test_resumes_a_job_recorded_before_model_defaults(temperature, model, model_files, run_cli, tmp_path):
    requests, output, record = (tmp_path / name for name in ("in.jsonl", "out.jsonl", "out.jsonl.job"))
    requests.write_text('{"prompt": "Hello"}\n' * 3)
    arguments = ["batch", model_files[0], "--spec", model_files[1], *COMMON_OPTIONS, "--input", requests, "-o", output]
    arguments += [] if temperature is None else ["--temp", temperature]

    def read_texts():
        return [json.loads(line)["text"] for line in output.read_text().splitlines()]

    run_cli(*arguments)
    settings = {"max_tokens": 12, "temperature": temperature or 0.8, "seed": 0, "raw": False}
    settings |= {"precision": "exact", "context": 256, "cache_type": "auto"}
    record.write_text(json.dumps(json.loads(record.read_text()) | {"settings": settings}))
    output.write_text('{"line": 1, "text": "earlier"}\n')
    assert "other settings" in run_cli(*arguments, "--temp", 0.3)[2]
    assert run_cli(*arguments)[0] == 0
    assert read_texts() == [
        "earlier",
        *(generate_text(model, SamplingParams().override(temperature), seed) for seed in (2, 3)),
    ]

    output.unlink()
    run_cli(*arguments)
    assert read_texts() == [generate_text(model, MODEL_SAMPLING.override(temperature), seed) for seed in (1, 2, 3)]


def test_resumes_a_job_recorded_without_a_penalty(model, model_files, run_cli, tmp_path, monkeypatch):
    requests, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_text('{"prompt": "Hello"}\n' * 2)
    arguments = ["batch", model_files[0], "--spec", model_files[1], *COMMON_OPTIONS, "--input", requests, "-o", output]
    run_cli(*arguments)
    complete_text = output.read_text()
    output.write_text(complete_text.splitlines(keepends=True)[0])
    set_default_penalty(monkeypatch)
    assert "other settings" in run_cli(*arguments, "--repeat-penalty", 1.3)[2]
    run_cli(*arguments)
    assert output.read_text() == complete_text
