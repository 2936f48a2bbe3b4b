import json
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from filelock import FileLock
from safetensors.numpy import save_file

import gpuplan
from benchmarks import synthetic
from benchmarks.support import synthetic_vocabulary
from gpuplan.engine.core import EngineCore
from gpuplan.offline.fingerprint import compute_model_digests
from gpuplan.text.chat_images import create_user_message
from specs.checkpoints.loader import open_checkpoint
from tests.support.files.gguf_files import open_gguf_writer
from tests.support.image_models import create_image, encode_image, write_image_model

REQUESTS = [
    {"id": "a", "prompt": "Héllo", "max_tokens": 9, "temperature": 0},
    {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "seed": 7},
    {"id": 3, "prompt": "one two", "raw": True, "max_tokens": 5.0, "top_k": 3, "stop": None},
]


def encode_json_lines(requests):
    return "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests).encode()


@pytest.fixture
def run_batch(run_cli, get_model_file, tmp_path):
    def run_batch(data, *extra_arguments, output="out.jsonl", quantization="q8_0"):
        (tmp_path / "in.jsonl").write_bytes(data)
        file_arguments = ("--input", tmp_path / "in.jsonl", "--output", tmp_path / output)
        status, _, stderr = run_cli(
            "batch",
            get_model_file("tiny", quantization),
            *file_arguments,
            "--device",
            "numpy",
            "--context",
            128,
            *extra_arguments,
        )
        rows = (tmp_path / output).read_bytes().splitlines() if not status else []
        return status, [json.loads(line) for line in rows], stderr

    return run_batch


def test_rows_preserve_request_order_and_match_sequential_generation(run_batch, get_model_file):
    status, rows, _ = run_batch(encode_json_lines(REQUESTS), "--parallel", 2, "--seed", 10)
    model = gpuplan.load(get_model_file("tiny", "q8_0"), device="numpy")
    expected_generators = [
        lambda: model.generate("Héllo", 9, temperature=0),
        lambda: model.generate("Hi", 2, seed=7),
        lambda: model.generate("one two", 5, raw=True, top_k=3, seed=13),
    ]
    assert status == 0
    assert [row["text"] for row in rows] == ["".join(generate()) for generate in expected_generators]
    assert [(row["line"], row.get("id"), row["completion_tokens"]) for row in rows] == [
        (1, "a", 9),
        (2, None, 2),
        (3, 3, 5),
    ]


def test_stop_string_ends_generation(run_batch):
    full_text = run_batch(encode_json_lines(REQUESTS[:1]))[1][0]["text"]
    (row,) = run_batch(encode_json_lines([{**REQUESTS[0], "stop": full_text[-2:]}]), output="stopped.jsonl")[1]
    assert (row["text"], row["finish_reason"]) == (full_text.partition(full_text[-2:])[0], "stop")


def test_bom_and_crlf_do_not_change_the_fingerprint(run_batch):
    _, rows, _ = run_batch(encode_json_lines(REQUESTS))
    windows_data = b"\xef\xbb\xbf" + encode_json_lines(REQUESTS).replace(b"\n", b"\r\n") + b"\r\n"
    assert run_batch(windows_data, output="other.jsonl")[1] == rows
    assert "Wrote 0 rows" in run_batch(windows_data)[2]
    assert "UTF-8" in run_batch(encode_json_lines(REQUESTS).decode().encode("utf-16"), output="third.jsonl")[2]


@pytest.mark.parametrize(
    "document", [json.dumps(REQUESTS), json.dumps(REQUESTS, indent=1), json.dumps(REQUESTS[0], indent=1)]
)
def test_rejects_single_json_document(run_batch, document):
    status, _, stderr = run_batch(document.encode())
    assert status == 2 and "one JSON document" in stderr


TOOL_CALLS_LINE = b'{"messages": [{"role": "", "content": "", "tool_calls": %b}]}'
ERRORS_BY_INVALID_LINE = {
    b"{'prompt': 1}": "not JSON",
    b"[1]": "not a JSON object",
    b"[" * 100_000: "not JSON",
    b'{"prompt": "\xe9"}': "not UTF-8",
    b'{"id": "\\ud800", "prompt": "\\ud800"}': "not valid Unicode",
    b'{"promt": "x"}': "prompt",
    b'{"prompt": "x", "max_tokens": true}': "an integer",
    b'{"prompt": "x", "temperature": NaN}': "temperature",
    b'{"prompt": "x", "stop": [1]}': "strings",
    b'{"messages": [1]}': "message",
    TOOL_CALLS_LINE % b"[[]]": "a list of objects",
    TOOL_CALLS_LINE % (b'[{"function": %b}]' % (b"[" * 700 + b"]" * 700)): "too deeply",
    b'{"seed": 1}': "either",
    json.dumps({"messages": [create_user_message("", ["~\0"])]}).encode(): "cannot read images",
    b'{"prompt": "%b"}' % (b"word " * 300): "context length is 128",
}


def test_invalid_line_produces_error_row(run_batch):
    status, rows, stderr = run_batch(b"\n".join([*ERRORS_BY_INVALID_LINE, b"", encode_json_lines(REQUESTS[1:2])]))
    assert status == 0
    assert all(message in row["error"] for row, message in zip(rows, ERRORS_BY_INVALID_LINE.values(), strict=False))
    assert (rows[-1]["line"], rows[-1]["completion_tokens"]) == (len(ERRORS_BY_INVALID_LINE) + 2, 2)
    assert (
        f"{len(ERRORS_BY_INVALID_LINE)} of them contain an error\nFirst error, at line 1: the line is not JSON"
        in stderr
    )


def test_resumes_from_any_byte_offset(run_batch, tmp_path):
    run_batch(encode_json_lines(REQUESTS))
    complete_output = (tmp_path / "out.jsonl").read_bytes()
    first_newline = complete_output.index(b"\n")
    for size in (0, 5, first_newline, first_newline + 1, first_newline + 9, len(complete_output) - 1):
        (tmp_path / "out.jsonl").write_bytes(complete_output[:size])
        run_batch(encode_json_lines(REQUESTS))
        assert (tmp_path / "out.jsonl").read_bytes() == complete_output


def test_full_disk_leaves_complete_rows_and_resumes(run_batch, tmp_path):
    data = encode_json_lines({"id": "x" * 999, "prompt": "a", "max_tokens": 1} for _ in range(3))
    expected, file_size_limits = run_batch(data, output="complete.jsonl")[1], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(data) + 10, file_size_limits[1]))
    try:
        status, _, stderr = run_batch(data)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, file_size_limits)
    assert status == 2 and "out.jsonl: File too large. Run the same command again" in stderr
    assert [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()] == expected[:2]
    assert run_batch(data)[1] == expected


def test_interrupt_before_first_row_leaves_no_files(run_batch, tmp_path, monkeypatch):
    monkeypatch.setattr(EngineCore, "step", lambda *_: signal.raise_signal(signal.SIGINT))
    assert run_batch(encode_json_lines(REQUESTS))[0] == 130
    assert not list(tmp_path.glob("out.*"))


def test_fingerprint_distinguishes_weights_quantized_on_load(run_cli, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(encode_json_lines(REQUESTS[1:2]))
    file_arguments = ("--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl")
    for seed, status in ((0, 0), (0, 0), (1, 2)):
        synthetic.write_synthetic_model(tmp_path / "m.gguf", synthetic.MODEL_SHAPES["tiny"], "f16", seed)
        with (tmp_path / "m.gguf").open("r+b") as file:  # fine-tuning may leave the norms unchanged
            for tensor in open_checkpoint(tmp_path / "m.gguf").tensors.values():
                file.seek(tensor.offset)
                file.write(bytes(64 * (tensor.format == "F32")))
        assert (
            run_cli("batch", tmp_path / "m.gguf", *file_arguments, "--device", "numpy", "--quantize", "q8_0")[0]
            == status
        )


@pytest.fixture
def resume_custom_job(run_cli, tmp_path, monkeypatch):
    """Return a function that keeps a job's first row, reruns it and returns its stderr. Its spec includes part.yaml."""
    add_vocabulary = synthetic_vocabulary.add_vocabulary

    def add_metadata(writer, vocab_size):
        add_vocabulary(writer, vocab_size)
        writer.add_embedding_length(16)

    monkeypatch.setattr(synthetic_vocabulary, "add_vocabulary", add_metadata)
    checkpoint_path, spec_path = write_image_model(tmp_path)
    spec_text = spec_path.read_text().replace("include: [", "include: [part.yaml, ")
    spec_path.write_text(spec_text + "checkpoint: {gguf: {ignore: v.w}}\n")
    (tmp_path / "part.yaml").write_text("spec: 1\nimport: [library.yaml]\n")
    (tmp_path / "library.yaml").write_text("spec: 1\nparams: {gain: 1}\n")
    (tmp_path / "image.png").write_bytes(encode_image(create_image(2, 2)))
    request = {"messages": [create_user_message("Hi", [str(tmp_path / "image.png")])], "max_tokens": 2}
    (input_path := tmp_path / "in.jsonl").write_bytes(encode_json_lines([request] * 2))
    (output_path := tmp_path / "out.jsonl").touch()

    def resume_job():
        output_path.write_bytes(b"".join(output_path.read_bytes().splitlines(keepends=True)[:1]))
        options = ("--spec", spec_path, "--input", input_path, "--output", output_path, "--device", "numpy")
        return run_cli("batch", checkpoint_path, *options, "--context", 64)[2]

    assert resume_job().endswith(f"Wrote 2 rows to {output_path}\n")
    return resume_job


def test_fingerprint_covers_nested_spec_files_and_extends_an_older_record(resume_custom_job, tmp_path):
    record_path, library_path = tmp_path / "out.jsonl.job", tmp_path / "library.yaml"
    record = json.loads(record_path.read_text())
    record_path.write_text(json.dumps({key: record[key] for key in ("requests", "weights", "settings")}))
    library_path.write_bytes(b"\xef\xbb\xbf" + library_path.read_bytes().replace(b"\n", b"\r\n"))
    assert "from a previous run" in resume_custom_job()
    assert json.loads(record_path.read_text()) == record
    library_path.write_text("spec: 1\nparams: {gain: 2}\n")
    assert "other spec files;" in resume_custom_job()


@pytest.mark.parametrize(
    ("file_name", "original", "replacement", "message"),
    [
        ("image.png", b"IDAT", b"IDAX", "other image files;"),
        ("stub.gguf", b"<|endoftext|>", b"<|endofline|>", "other contents of the model's files;"),
        ("stub.gguf", b"{{ message.content }}", b"{{ message.role    }}", "other contents of the model's files;"),
    ],
)
def test_resumes_only_with_the_original_files(resume_custom_job, tmp_path, file_name, original, replacement, message):
    data, record = (tmp_path / file_name).read_bytes(), (tmp_path / "out.jsonl.job").read_bytes()
    complete_output = (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / file_name).write_bytes(data.replace(original, replacement))
    assert message in resume_custom_job()
    assert (tmp_path / "out.jsonl.job").read_bytes() == record
    (tmp_path / file_name).write_bytes(data)
    assert "after 1 from a previous run" in resume_custom_job()
    assert (tmp_path / "out.jsonl").read_bytes() == complete_output


def test_fingerprint_covers_every_file_of_a_directory_but_not_its_line_endings(tmp_path):
    def compute_digests():
        return compute_model_digests(gpuplan.load(tmp_path, spec_path, "numpy"), {})

    _, spec_path = write_image_model(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "stub"}\n')
    (tmp_path / "modules.json").write_text("[]")
    save_file({"w": np.zeros(100, np.float32)}, tmp_path / "model.safetensors")
    digests = compute_digests()
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{"model_type": "stub"}\r\n')
    assert compute_digests() == digests
    names = ["config.json", "tokenizer.json", "chat_template.jinja", "generation_config.json", "1_Pooling/config.json"]
    (tmp_path / "1_Pooling").mkdir()
    for name in names:
        (tmp_path / name).write_text('{"model_type": "other"}')
    save_file({"w": np.float32([0] * 99 + [1])}, tmp_path / "model.safetensors")
    changed_keys = {key for key, digest in compute_digests().items() if digest != digests[key]}
    assert changed_keys == {f"contents of {name}" for name in (*names, "the weight files")}


def test_resumes_with_an_added_projector_but_not_with_a_replaced_one(resume_custom_job, tmp_path):
    for weight_value, message in ((1, "from a previous run"), (2, "other projector weights and")):
        with open_gguf_writer(tmp_path / "mmproj.gguf", "clip") as writer:
            writer.add_uint32("clip.vision.projection_dim", 16)
            writer.add_tensor("v.w", np.full(8, weight_value, np.float32))
        assert message in resume_custom_job()


@pytest.mark.slow
def test_resumes_after_sigkill(run_batch, get_model_file, tmp_path):
    data = encode_json_lines({"prompt": f"request {index}", "max_tokens": 1 + index % 7} for index in range(80))
    expected = run_batch(data, output="complete.jsonl")[1]
    output = tmp_path / "out.jsonl"
    arguments = ["--input", tmp_path / "in.jsonl", "--output", output, "--device", "numpy", "--context", "128"]
    with subprocess.Popen(
        [sys.executable, "-m", "gpuplan", "batch", get_model_file("tiny", "q8_0"), *arguments]
    ) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.005)
        process.kill()
    _, rows, stderr = run_batch(data)
    assert rows == expected
    assert "from a previous run" in stderr


def test_rejects_conflicting_output_file_without_overwriting_it(run_batch, tmp_path):
    run_batch(encode_json_lines(REQUESTS))
    complete_output = (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / "notes.txt").write_text("mine")
    results_by_message = {
        "other requests": run_batch(encode_json_lines(REQUESTS[:2])),
        "other settings": run_batch(encode_json_lines(REQUESTS), "--seed", 1),
        "other weights": run_batch(encode_json_lines(REQUESTS), quantization="f16"),
        "notes.txt exists": run_batch(encode_json_lines(REQUESTS), output="notes.txt"),
        "in.jsonl exists": run_batch(encode_json_lines(REQUESTS), output="in.jsonl"),
    }
    with FileLock(tmp_path / ".out.jsonl.lock"):
        results_by_message["another job is writing"] = run_batch(encode_json_lines(REQUESTS))
    assert all(status == 2 and message in stderr for message, (status, _, stderr) in results_by_message.items())
    assert ((tmp_path / "out.jsonl").read_bytes(), (tmp_path / "notes.txt").read_text()) == (complete_output, "mine")
    (tmp_path / "out.jsonl").write_bytes(complete_output.partition(b"\n")[2])
    assert "was changed" in run_batch(encode_json_lines(REQUESTS))[2]
