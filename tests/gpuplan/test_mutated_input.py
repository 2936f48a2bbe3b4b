"""Mutated checkpoints, hints, plans and arrays are accepted or raise UserError, and never another exception."""

import io
import json
import zipfile
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

import gpuplan
from benchmarks.support.encoder_checkpoints import TINY_CONFIGS, write_model_directory
from gpuplan.inputs.array_files import read_inputs
from planner.kernels.registry import VARIANTS
from planner.rules.registry import RULES
from planner.search.hints import parse_hint
from specs.binding import model_registry
from specs.checkpoints.loader import open_checkpoint
from tests.support.files.gguf_files import open_gguf_writer
from tests.support.generators.mutations import BOUNDARY_INTEGERS, mutate_bytes, mutate_json, mutate_text, run_fuzz_cases

REPOSITORY_ROOT = Path(gpuplan.__file__).parent.parent
EXAMPLE_SPEC = REPOSITORY_ROOT / "specs/examples/scores.yaml"
TOKENS = ["<unk>", "<s>", "</s>", "a", "b", "ab", "▁", "▁a"]
MATRICES = {
    "token_embd": "embed_tokens",
    "blk.0.attn_output": "layers.0.self_attn.o_proj",
    **{f"blk.0.attn_{name}": f"layers.0.self_attn.{name}_proj" for name in "qkv"},
    **{f"blk.0.ffn_{name}": f"layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")},
}
NORMS = {
    "output_norm": "norm",
    "blk.0.attn_norm": "layers.0.input_layernorm",
    "blk.0.ffn_norm": "layers.0.post_attention_layernorm",
}
WEIGHTS = {
    names: np.random.default_rng(index).random((8, 8) if names[0] in MATRICES else 8, np.float32)
    for index, names in enumerate((MATRICES | NORMS).items())
}
METADATA = {
    **{f"llama.{key}": 8 for key in ("embedding_length", "feed_forward_length", "vocab_size")},
    **{f"llama.{key}": 2 for key in ("attention.head_count", "attention.head_count_kv")},
    "llama.block_count": 1,
    "llama.context_length": 64,
    "llama.rope.dimension_count": 4,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "llama.rope.freq_base": 1e4,
    "llama.rope.scaling.type": "linear",
    "llama.rope.scaling.factor": 2.0,
    "llama.attention.sliding_window": 16,
    **{f"tokenizer.ggml.{role}_token_id": token_id for token_id, role in enumerate(("unknown", "bos", "eos"))},
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 1, 1],
    "tokenizer.ggml.scores": [0.0] * 8,
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.pre": "gpt-2",
}
GGUF_VALUES = [
    *BOUNDARY_INTEGERS[:-2],
    -1,
    0.5,
    float("nan"),
    float("inf"),
    True,
    "a",
    "a" * 5000,
    [1, 2],
    [0.5],
    ["a"],
    [[1]],
]
CONFIG = {
    "model_type": "llama",
    "hidden_size": 8,
    "intermediate_size": 8,
    "vocab_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "sliding_window": 16,
    "tie_word_embeddings": True,
    "hidden_act": "silu",
    "attention_bias": False,
    "bos_token_id": 1,
    "eos_token_id": [2],
    "rope_scaling": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32},
}
HINTS = [
    "use(scores, matvec, threads=256)",
    "use(layer[3].down, rows=2, tokens=4)",
    "avoid(tiled)",
    "avoid(fusion)",
    "cut(centred)",
    "fuse(scores, best)",
    "skip(hoist_row_scales)",
]
PLAN_WORDS = ["use", "avoid", "cut", "fuse", "skip", "true", "threads", "centred", "x", "lambda", "1e999", "'a'"]
PLAN_WORDS += [variant.name for variant in VARIANTS] + [rule.__name__ for rule in RULES[:3]]


@pytest.fixture(autouse=True)
def cache_parsed_specs(monkeypatch):
    for name in ("read_spec", "read_yaml_document"):
        monkeypatch.setattr(model_registry, name, cache(getattr(model_registry, name)))


def write_gguf(path, metadata):
    with open_gguf_writer(path, "llama") as writer:
        for key, value in metadata.items():
            is_integer = type(value) is int
            writer.add_key_value(
                key, value, gguf.GGUFValueType.INT64 if is_integer else gguf.GGUFValueType.get_type(value)
            )
        for (name, _), values in WEIGHTS.items():
            writer.add_tensor(f"{name}.weight", values)
    return path


def write_tokenizer(directory):
    model = models.BPE({token: token_id for token_id, token in enumerate(TOKENS)}, [("a", "b")], unk_token="<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(TOKENS[:3])
    backend.save(str(directory / "tokenizer.json"), pretty=False)


def write_llama(directory):
    tensors = {f"model.{name}.weight": values for (_, name), values in WEIGHTS.items()}
    shards = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        safetensors.numpy.save_file(
            {name: tensors[name] for name in shards if shards[name] == shard}, directory / shard
        )
    write_tokenizer(directory)
    files = {
        "config": CONFIG,
        "model.safetensors.index": {"weight_map": shards},
        "generation_config": {"bos_token_id": 1, "eos_token_id": [2, 0]},
        "tokenizer_config": {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "add_bos_token": True},
    }
    for name, content in files.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return directory


def generate_text(source):
    return "".join(gpuplan.load(source, device="numpy").generate("ab a?", 2, raw=True, seed=0))


def fuzz_directory(directory, run_model, case_count):
    """Call `run_model` with one file of `directory` mutated at a time, most often config.json."""
    original_bytes_by_path = {path: path.read_bytes() for path in sorted(directory.rglob("*.*"))}

    def run_case(rng):
        path = rng.choice([*original_bytes_by_path, *[directory / "config.json"] * 3])
        data = original_bytes_by_path[path]
        if path.suffix == ".json":
            data = mutate_json(data, rng)
        elif (header_end := 8 + int.from_bytes(data[:8], "little")) and rng.random() < 0.3:
            data = mutate_bytes(data, rng, header_end)
        else:
            header = mutate_json(data[8:header_end], rng)
            data = len(header).to_bytes(8, "little") + header + data[header_end:]
        path.write_bytes(data)
        try:
            run_model(directory)
        finally:
            path.write_bytes(original_bytes_by_path[path])

    run_model(directory)
    run_fuzz_cases(run_case, case_count)


def test_mutated_gguf_file_is_accepted_or_raises_user_error(tmp_path):
    def run_case(rng):
        metadata = METADATA | {"tokenizer.ggml.model": rng.choice(["gpt2", "llama", "bert"])}
        if rng.random() < 0.4:
            write_gguf(path, metadata | {rng.choice(list(metadata)): rng.choice(GGUF_VALUES)})
            return generate_text(path)
        tensors = open_checkpoint(write_gguf(path, metadata)).tensors
        path.write_bytes(mutate_bytes(path.read_bytes(), rng, min(tensor.offset for tensor in tensors.values())))
        return generate_text(path)

    path = tmp_path / "model.gguf"
    run_fuzz_cases(run_case, 60)


def test_mutated_language_model_directory_is_accepted_or_raises_user_error(tmp_path):
    fuzz_directory(write_llama(tmp_path), generate_text, 50)


@pytest.mark.parametrize("name", TINY_CONFIGS)
def test_mutated_encoder_or_classifier_directory_is_accepted_or_raises_user_error(tmp_path, name):
    def run_model(directory):
        model = gpuplan.load(directory, device="numpy")
        return model.embed("ab a?") if name == "MiniLM" else model.classify(np.zeros((5, 9, 3), np.uint8))

    if name == "MiniLM":
        write_tokenizer(tmp_path)
    fuzz_directory(write_model_directory(tmp_path, TINY_CONFIGS[name]), run_model, 20)


def test_mutated_hint_is_accepted_or_raises_user_error():
    def run_case(rng):
        hint = parse_hint(mutate_text(rng.choice(HINTS), rng, PLAN_WORDS))
        assert parse_hint(hint.text) == hint
        assert len(model.explain(profile="h100", hints=[hint.text]).plan.hint_reports) == 1

    model = gpuplan.load(EXAMPLE_SPEC)
    run_fuzz_cases(run_case, 60)


def test_mutated_saved_plan_is_accepted_or_raises_user_error(tmp_path):
    def run_case(rng):
        path.write_bytes(mutate_text(text, rng, PLAN_WORDS).encode(errors="surrogatepass"))
        assert gpuplan.load(EXAMPLE_SPEC, plan=path).explain(profile="h100").plan.dispatches

    gpuplan.load(EXAMPLE_SPEC).explain(profile="h100", hints=["cut(centred)"]).save(path := tmp_path / "plan.yaml")
    text = path.read_text()
    run_fuzz_cases(run_case, 30)


def test_mutated_array_file_is_accepted_or_raises_user_error(tmp_path):
    def run_case(rng):
        suffix, data = rng.choice(files)
        (path := tmp_path / f"x{suffix}").write_bytes(mutate_bytes(data, rng))
        assert np.array(read_inputs([f"x={path}"])["x"]).size <= values.size * 4

    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.save(npy_file := io.BytesIO(), values)
    files = [(".npy", npy_file.getvalue()), (".safetensors", safetensors.numpy.save({"x": values}))]
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(npz_file := io.BytesIO(), "w", method) as archive:
            archive.writestr(zipfile.ZipInfo("x.npy"), npy_file.getvalue(), method)
        files.append((".npz", npz_file.getvalue()))
    run_fuzz_cases(run_case, 400)
