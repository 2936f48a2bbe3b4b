"""Runs each page's shell and Python examples verbatim, in a directory with the files that they reference."""

import argparse
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

import gguf
import matplotlib.cbook
import numpy as np
import pytest
import transformers

import gpuplan
from benchmarks import synthetic
from benchmarks.support.whisper_checkpoints import TINY_CONFIG, write_whisper_directory
from tests.oracle.random_models import COMMON_CONFIG, save_random_model, save_tokenizer
from tests.support.documentation import DOC_PAGES, REPOSITORY_ROOT
from tests.support.files.audio_files import create_tone, encode_audio

DOCUMENTATION_TEXT = "".join(page.read_text(encoding="utf-8") for page in DOC_PAGES)
# Installing, the test suites, the benchmarks and the tutorial have tests of their own, and there is no second machine.
SKIPPED_COMMAND_PATTERN = re.compile(r"pip install|tests/run|pytest|python -m benchmarks|--ray \d")
DOCUMENTED_MODEL_DIRECTORY = "directory"  # the Hugging Face model path in the commands of docs/usage.md
RUN_PAGES = [page for page in DOC_PAGES if not page.name.startswith(("README", "tutorial"))]
# A local path shadows a hub id. These models are slow on a software device, and have accuracy tests of their own.
LOCAL_MODELS_BY_HUB_ID = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "model.gguf",
    "openai-community/gpt2": "model.gguf",
    "microsoft/resnet-50": "classifier",
    "openai/whisper-small": "whisper",
}
PROFILE_CHANGING_COMMANDS = ("gpuplan calibrate", "gpuplan tune")


def amplify_end_token(gguf_path):
    """Scale the end token's tied Q8_0 embedding, so that a random model stops after a few tokens."""
    reader = gguf.GGUFReader(gguf_path, "r+")
    embedding = next(tensor.data for tensor in reader.tensors if tensor.name == "token_embd.weight")
    blocks = embedding[reader.fields["tokenizer.ggml.eos_token_id"].contents()].view(np.float16).reshape(-1, 17)
    blocks[:, 0] *= 50
    reader.data.flush()


def save_image_classifier(directory):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=5)
    transformers.ResNetForImageClassification(config).save_pretrained(directory)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}).save_pretrained(directory)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("documentation")
    (directory / "specs").symlink_to(REPOSITORY_ROOT / "specs")
    (directory / "MODEL").symlink_to("model.gguf")
    shutil.copy(REPOSITORY_ROOT / "specs/examples/prefix_sum.yaml", directory / "spec.yaml")
    shutil.copy(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False), directory / "photo.jpg")
    synthetic.write_synthetic_model(
        directory / "model.gguf",
        replace(synthetic.MODEL_SHAPES["tiny"], layer_count=1, head_count=2, kv_head_count=1),
        "q8_0",
    )
    amplify_end_token(directory / "model.gguf")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model_directory = directory / DOCUMENTED_MODEL_DIRECTORY
    save_random_model(transformers.LlamaConfig(**COMMON_CONFIG, **sizes, max_position_embeddings=64), model_directory)
    save_tokenizer(model_directory)
    save_image_classifier(directory / "classifier")
    write_whisper_directory(directory / "whisper", TINY_CONFIG)
    for hub_id, local_name in LOCAL_MODELS_BY_HUB_ID.items():
        (directory / hub_id).parent.mkdir(exist_ok=True)
        (directory / hub_id).symlink_to(directory / local_name)
    encode_audio(create_tone(0.5), "mp3", path=directory / "talk.mp3")
    for name, shape in {"x": (5, 64), "w": (64, 10), "payments": 7}.items():
        np.save(directory / f"{name}.npy", np.random.default_rng(0).normal(size=shape))
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "additionalProperties": False}
    file_contents = {
        "question.txt": "Why?",
        "lines.txt": "one\ntwo\n",
        "article.txt": "The ferry left at noon.",
        "city.json": json.dumps(schema),
        "requests.jsonl": json.dumps({"prompt": "Hello", "max_tokens": 4}),
    }
    for name, text in file_contents.items():
        (directory / name).write_text(text, encoding="utf-8")
    return directory


@pytest.mark.usefixtures("calibrated_cache")
def test_readme_examples_run(tmp_path, monkeypatch):
    run_examples(REPOSITORY_ROOT / "README.md", tmp_path, monkeypatch)


@pytest.mark.usefixtures("device")  # the commands load its stored profile
@pytest.mark.parametrize("page", RUN_PAGES, ids=[page.name for page in RUN_PAGES])
def test_page_examples_run(page, working_directory, monkeypatch):
    run_examples(page, working_directory, monkeypatch)


def run_examples(page, working_directory, monkeypatch):
    monkeypatch.chdir(working_directory)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    namespace = {
        "gpuplan": gpuplan,
        "numpy": np,
        "model": gpuplan.load("HuggingFaceTB/SmolLM2-135M-Instruct", context=64),
    }
    with ExitStack() as exit_stack:
        for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.M):
            if language == "python":
                exec(code, namespace)
                continue
            for command in filterfalse(SKIPPED_COMMAND_PATTERN.search, code.replace("\\\n", "").splitlines()):
                if command.startswith("gpuplan serve"):
                    start_server(command, exit_stack)
                    continue
                run_command(command)
                for result_path in working_directory.glob("results.jsonl*"):
                    result_path.unlink()


def run_command(command):
    """Run `command`. If it changes the device's profile, it gets a copy, so that later commands keep their plans."""
    with tempfile.TemporaryDirectory() as private_cache:
        environment = dict(os.environ)
        if command.startswith(PROFILE_CHANGING_COMMANDS):
            shutil.copytree(Path(environment["GPUPLAN_CACHE"], "devices"), Path(private_cache, "devices"))
            environment["GPUPLAN_CACHE"] = private_cache
        result = subprocess.run(
            command, shell=True, input="Hello\n", capture_output=True, text=True, timeout=600, env=environment
        )
    assert result.returncode == 0, f"{command}\n{result.stderr}"
    assert result.stdout or result.stderr, command


def start_server(command, exit_stack):
    server = exit_stack.enter_context(subprocess.Popen(shlex.split(command), stderr=subprocess.PIPE, text=True))
    exit_stack.callback(server.terminate)
    assert any("http://127.0.0.1" in log_line and "error" not in log_line for log_line in server.stderr)


@pytest.mark.parametrize("command", sorted(set(re.findall(r"python -m (benchmarks\.[^`\n]+)", DOCUMENTATION_TEXT))))
def test_benchmark_accepts_documented_arguments(monkeypatch, command):
    class ParsingFinished(Exception):
        pass

    def parse_arguments_and_stop(parser, *arguments, parse=argparse.ArgumentParser.parse_known_args):
        assert parse(parser, *arguments)[1] == []
        raise ParsingFinished

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse_arguments_and_stop)  # which parse_args calls
    monkeypatch.setattr(sys, "argv", shlex.split(command))
    with pytest.raises(ParsingFinished):
        runpy.run_path(str(REPOSITORY_ROOT / f"{sys.argv[0].replace('.', '/')}.py"), run_name="__main__")
