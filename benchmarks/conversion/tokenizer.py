"""GGUF conversion of byte-level BPE and WordPiece tokenizers."""

import json
from typing import Any

import gguf

from gpuplan.text.backend import load_tokenizer_backend
from gpuplan.text.byte_encoding import METASPACE
from specs.checkpoints.checkpoint import Checkpoint
from specs.support.errors import UserError


def add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    """Add the vocabulary, merges, special tokens and chat template of a Hugging Face directory."""
    if not (checkpoint.path / "tokenizer.json").is_file():
        writer.add_tokenizer_model("none")
        return
    tokenizer_config = json.loads(load_tokenizer_backend(checkpoint.path / "tokenizer.json").to_str())
    vocabulary = tokenizer_config["model"]["vocab"]
    if tokenizer_config["model"]["type"] == "WordPiece":
        writer.add_tokenizer_model("bert")
        # GGUF marks the start of a word, not its continuation.
        vocabulary = {
            text[2:] if text.startswith("##") else METASPACE + text: token_id for text, token_id in vocabulary.items()
        }
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_get_pre_tokenizer_name(tokenizer_config["pre_tokenizer"]))
    entries = {token_id: (text, gguf.TokenType.NORMAL) for text, token_id in vocabulary.items()}
    for added_token in tokenizer_config["added_tokens"]:
        token_type = gguf.TokenType.CONTROL if added_token["special"] else gguf.TokenType.USER_DEFINED
        entries[added_token["id"]] = (added_token["content"], token_type)
    vocab_size = checkpoint.metadata["vocab_size"]  # the embedding table may have unused rows
    rows = [entries.get(token_id, (f"[PAD{token_id}]", gguf.TokenType.UNUSED)) for token_id in range(vocab_size)]
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([token_type for _, token_type in rows])
    gguf.SpecialVocab(checkpoint.path, load_merges=True, n_vocab=vocab_size).add_to_gguf(writer, quiet=True)


def _get_pre_tokenizer_name(pre_tokenizer_config: dict[str, Any] | None) -> str:
    """Return the pre-tokenizer family name that GGUF stores instead of the splitting rules."""
    match (pre_tokenizer_config or {}).get("pretokenizers", [pre_tokenizer_config]):
        case [{"type": "ByteLevel", "add_prefix_space": False}]:
            return "gpt-2"
        case [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}]:
            return "smollm"
        case [{"pattern": {"Regex": str(regex)}}, {"type": "ByteLevel"}] if r"\p{L}+|\p{N}{1,3}|" in regex:
            return "llama-bpe"
    raise UserError(
        "Unsupported pre_tokenizer in tokenizer.json: expected that of GPT-2, SmolLM or Llama 3. "
        "Use llama.cpp's converter."
    )
