"""gpuplan's tokenizers against transformers and llama.cpp. Needs the hub, and llama.cpp's tools on PATH."""

import json
import random
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest
import tokenizers
import transformers

import gpuplan
from benchmarks import synthetic
from benchmarks.convert import convert_to_gguf
from gpuplan.text.loader import load_encoder_backend, load_tokenizer
from gpuplan.text.pre_tokenizers import PRE_TOKENIZER_CONFIGS
from specs.checkpoints.loader import open_checkpoint
from tests.support.files.gguf_files import open_gguf_writer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
FRAGMENTS = [
    *["hello", "World", "camelCase", "HTTPServer", "I'll", "WE'RE", "'s", "naïve", "привет", "नमस्ते"],
    *["日本語", "한국어", "🦙", "e\u0301", "7", "42", "1234567", "3.14", "½", "...", "!?", "(a/b)", "$", "_"],
    *[" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "/\n"],
]
TEXT = "".join(random.Random(0).choices(FRAGMENTS, k=3000))
# llama.cpp's approximations of Unicode classes differ from the models' own patterns on combining marks and
# on the case of letters outside ASCII. gpuplan follows the models.
PLAIN_TEXT = "".join(random.Random(0).choices([text for text in FRAGMENTS if text.isascii()], k=3000))
APPROXIMATED_PRE_TOKENIZERS = {"tekken", "gpt-4o", "llama4", "kanana2", "minimax-m2"}
# The pinned llama.cpp build lacks these names, or predates a correction to them.
NEWER_PRE_TOKENIZERS = {"domyn-edge", "glm4", "glm5", "granite-embed-multi-97m", "hy_v4", "inkling2", "mellum2"}
NEWER_PRE_TOKENIZERS |= {"nemotron-3.5-embed", "pixtral", "qwen4", "talkie"}
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "Be brief. "},
        {"role": "user", "content": "\n\nIs 1 <"},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "日本語 🦙\n"},
    ],
]


def compute_llama_cpp_token_ids(path, text, parse_special=False):
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    result = subprocess.run(
        command + ["--no-parse-special"] * (not parse_special), input=text.encode(), capture_output=True
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def write_vocabulary(directory, tokenizer_model, tokens, **metadata):
    """Write vocabulary.gguf. Each key of `metadata` names an `add_` method of the writer."""
    with open_gguf_writer(path := directory / "vocabulary.gguf", "llama") as writer:
        for key, value in {"tokenizer_model": tokenizer_model, "token_list": tokens, **metadata}.items():
            getattr(writer, f"add_{key}")(value)
    return path


def generate_llama_cpp_text(path, prompt, *options):
    command = ["llama-completion", "-m", path, "-p", prompt, "-dev", "none", "-t", "1", "-c", "256"]
    options = ("-n", "12", "--temp", "0", "--no-display-prompt", *options)
    return subprocess.run([*command, *options], input=b"", capture_output=True, check=True).stdout


@pytest.fixture(scope="module")
def gguf_paths(tmp_path_factory):
    paths = {repo: tmp_path_factory.mktemp("gguf") / "model.gguf" for repo in (SMOLLM, GPT2)}
    for repo, path in paths.items():
        convert_to_gguf(repo, path)
    yield paths
    for path in paths.values():
        path.unlink()


@pytest.fixture(scope="module")
def unsplit_vocabulary():
    """Train BPE with no splitting. Its tokens span every kind of boundary, so a wrong split changes ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = byte_level
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=2000, initial_alphabet=byte_level.alphabet())
    backend.train_from_iterator([TEXT, PLAIN_TEXT], trainer)
    model = json.loads(backend.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


@pytest.mark.parametrize("pre_tokenizer", sorted(PRE_TOKENIZER_CONFIGS.keys() - NEWER_PRE_TOKENIZERS))
def test_each_pre_tokenizer_matches_llama_cpp(tmp_path, unsplit_vocabulary, pre_tokenizer):
    tokens, merges = unsplit_vocabulary
    write_vocabulary(tmp_path, "gpt2", tokens, tokenizer_pre=pre_tokenizer, token_merges=merges)
    text = PLAIN_TEXT if pre_tokenizer in APPROXIMATED_PRE_TOKENIZERS else TEXT
    tokenizer = load_tokenizer(open_checkpoint(tmp_path / "vocabulary.gguf"))
    assert tokenizer.encode(text) == compute_llama_cpp_token_ids(tmp_path / "vocabulary.gguf", text)


@pytest.mark.parametrize("repo", [SMOLLM, GPT2])
def test_huggingface_and_gguf_tokenizers_match_published_tokenizer(gguf_paths, repo):
    hub_checkpoint = open_checkpoint(repo)
    expected = tokenizers.Tokenizer.from_file(str(hub_checkpoint.path / "tokenizer.json")).encode(TEXT).ids
    assert compute_llama_cpp_token_ids(gguf_paths[repo], TEXT) == expected
    for checkpoint in (hub_checkpoint, open_checkpoint(gguf_paths[repo])):
        assert load_tokenizer(checkpoint).encode(TEXT) == expected
        assert load_tokenizer(checkpoint).decode(expected) == TEXT


def test_gpt2_pre_tokenizer_is_inferred_from_vocabulary(gguf_paths):
    checkpoint = open_checkpoint(gguf_paths[GPT2])
    legacy_metadata = {key: value for key, value in checkpoint.metadata.items() if key != "tokenizer.ggml.pre"}
    assert load_tokenizer(replace(checkpoint, metadata=legacy_metadata)).encode(TEXT) == compute_llama_cpp_token_ids(
        gguf_paths[GPT2], TEXT
    )


@pytest.mark.parametrize("model_name", ["Phi3", "other"])
def test_sentence_piece_matches_llama_cpp(tmp_path, model_name):
    """Cover Phi-3's role tokens, and Gemma's runs of whitespace and its lack of a leading space."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1000, limit_alphabet=50)
    backend.train_from_iterator(TEXT.replace(" ", "▁").split(), trainer)
    pieces = sorted(backend.get_vocab(), key=backend.token_to_id)
    role_tokens = ["<|endoftext|>", "<|assistant|>", "<|end|>", *["<|placeholder1|>"] * (model_name == "Phi3")]
    token_types = {
        **dict.fromkeys(["<unk>", "<s>", "</s>", *role_tokens], gguf.TokenType.CONTROL),
        **{f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)},
        **dict.fromkeys(pieces, gguf.TokenType.NORMAL),
        **dict.fromkeys(["\n\n", "  ", "   "] * (model_name != "Phi3"), gguf.TokenType.USER_DEFINED),
    }
    scores = [-float(rank) for rank in range(len(token_types))]
    write_vocabulary(
        tmp_path,
        "llama",
        list(token_types),
        name=model_name,
        token_types=list(token_types.values()),
        token_scores=scores,
        add_space_prefix=model_name == "Phi3",
    )
    text = f"<s> a<|end|>\n<|assistant|>\n b</s> c<|endoftext|> {TEXT.replace('   ', ' ')}"
    tokenizer = load_tokenizer(open_checkpoint(tmp_path / "vocabulary.gguf"))
    assert tokenizer.encode(text) == compute_llama_cpp_token_ids(tmp_path / "vocabulary.gguf", text)
    assert tokenizer.encode_prompt(text) == compute_llama_cpp_token_ids(
        tmp_path / "vocabulary.gguf", text, parse_special=True
    )


def test_gemma4_vocabulary_matches_llama_cpp(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1000, limit_alphabet=50)
    backend.train_from_iterator(TEXT.replace(" ", "▁").split("\n"), trainer)
    model = json.loads(backend.to_str())["model"]
    tokens = ["<bos>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    merges = [" ".join(pair) for pair in model["merges"]]
    path = write_vocabulary(tmp_path, "gemma4", tokens, token_merges=merges, bos_token_id=0, add_bos_token=False)
    assert load_tokenizer(open_checkpoint(path)).encode_prompt(TEXT) == [0, *compute_llama_cpp_token_ids(path, TEXT)]


def test_unigram_vocabulary_matches_llama_cpp_and_encodes_pairs(tmp_path):
    text = "  " + " ".join(TEXT.split()).replace(" h", "   h") + " "
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.train_from_iterator([text], tokenizers.trainers.UnigramTrainer(vocab_size=200))
    pieces = [piece for piece, _ in json.loads(backend.to_str())["model"]["vocab"]]
    tokens = ["<s>", "</s>", "<unk>", *pieces]
    types = [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.UNKNOWN] + [gguf.TokenType.NORMAL] * len(pieces)
    # Sums of integer scores are exact in llama.cpp's f32 arithmetic.
    scores = [-float(score) for score in random.Random(0).sample(range(100, 999), len(tokens))]
    flags = dict.fromkeys(["add_space_prefix", "remove_extra_whitespaces", "add_bos_token"], True)
    metadata = {"token_types": types, "token_scores": scores, "bos_token_id": 0, "token_type_count": 1}
    path = write_vocabulary(tmp_path, "t5", tokens, **metadata, **flags, add_eos_token=True)
    token_ids = compute_llama_cpp_token_ids(path, text)
    encoding = load_encoder_backend(open_checkpoint(path)).encode(text, text)
    assert encoding.ids == [0, *token_ids, 1, 1, *token_ids, 1]
    assert not any(encoding.type_ids)


def test_word_piece_matches_transformers():
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    expected = transformers.AutoTokenizer.from_pretrained(repo)(TEXT).input_ids
    assert load_tokenizer(open_checkpoint(repo)).encode_prompt(TEXT) == expected[:-1]  # all but [SEP]


@pytest.mark.parametrize("messages", CHATS)
def test_chat_encoding_matches_transformers(gguf_paths, messages):
    reference = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    for source in (SMOLLM, gguf_paths[SMOLLM]):
        assert load_tokenizer(open_checkpoint(source)).encode_chat(messages) == expected


def test_llama_cpp_generates_expected_text_from_converted_gguf(gguf_paths):
    assert b"Paris" in generate_llama_cpp_text(gguf_paths[SMOLLM], "What is the capital of France?", "--jinja", "-st")
    assert b"five, six" in generate_llama_cpp_text(gguf_paths[GPT2], "one, two, three, four,", "-no-cnv")


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_llama_cpp_runs_a_synthetic_file(tmp_path, architecture):
    path = tmp_path / "tiny.gguf"
    synthetic.write_synthetic_model(path, replace(synthetic.MODEL_SHAPES["tiny"], architecture=architecture), "q4_k_m")
    assert load_tokenizer(open_checkpoint(path)).encode(TEXT) == compute_llama_cpp_token_ids(path, TEXT)
    assert len(generate_llama_cpp_text(path, "hello", "-no-cnv", "--ignore-eos")) >= 12


@pytest.mark.parametrize("shape_name", ["qwen3.5-35b-a3b", "gemma-4-e4b", "gemma-4-26b-a4b", "gpt-oss-20b"])
def test_llama_cpp_and_gpuplan_run_a_reduced_synthetic_shape(tmp_path, shape_name):
    shape = synthetic.MODEL_SHAPES[shape_name]
    sizes = {"layer_count": 7, "hidden_size": 64, "intermediate_size": 32, "vocab_size": 1024}
    sizes |= {"expert_count": min(shape.expert_count, 8), "shared_kv_layer_count": min(shape.shared_kv_layer_count, 1)}
    synthetic.write_synthetic_model(path := tmp_path / "model.gguf", replace(shape, **sizes), "q8_0")
    assert len(generate_llama_cpp_text(path, "hello", "-no-cnv", "--ignore-eos")) >= 12
    assert np.isfinite(gpuplan.load(path, device="numpy", context=64).logits([1, 2])).all()
