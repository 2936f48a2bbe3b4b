"""Builds a tokenizer from GGUF metadata that produces the same token ids as llama.cpp."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import tokenizers
from gguf import TokenType
from tokenizers import models, normalizers, pre_tokenizers, processors

from gpuplan.text import byte_encoding
from gpuplan.text.backend import MAX_TOKEN_CHARACTERS, translate_tokenizer_errors
from gpuplan.text.byte_encoding import METASPACE
from gpuplan.text.chat_template import ChatTemplate
from gpuplan.text.pre_tokenizers import PRE_TOKENIZER_CONFIGS
from gpuplan.text.tokenizer import Tokenizer
from specs.checkpoints.checkpoint import Checkpoint
from specs.support.errors import UserError, suggest_name
from specs.support.garbage_collection import pause_garbage_collection

T = TypeVar("T")

USE_HF_SUGGESTION = "Use the model's Hugging Face directory instead."
STOP_TOKEN_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
UNSET_TOKEN_IDS = (-1, 2**32 - 1)  # as a signed and an unsigned id
SPECIAL_TOKEN_TYPES = frozenset({TokenType.CONTROL, TokenType.UNKNOWN})
ADDED_TOKEN_TYPES = SPECIAL_TOKEN_TYPES | {TokenType.USER_DEFINED}
# GGUF does not record which tokens strip trailing whitespace. In Phi-3's vocabulary, all added tokens but three do.
PHI3_MARKER_TOKENS = frozenset({"<|assistant|>", "<|end|>", "<|placeholder1|>"})
RSTRIP_EXEMPT_TOKENS = ("<unk>", "<s>", "<|endoftext|>")
# Identifies GPT-2's vocabulary by its size and last tokens, for the many files that predate the pre-tokenizer key.
GPT2_VOCAB_FINGERPRINT = (50_257, ["Ġinformants", "Ġgazed", "<|endoftext|>"])


class _Vocabulary:
    """A checkpoint's `tokenizer.ggml.*` keys, validated on access."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.tokens = self.read_array("tokens", str)
        if max(map(len, self.tokens)) > MAX_TOKEN_CHARACTERS:
            raise self.create_key_error("tokens", f"invalid: a token has more than {MAX_TOKEN_CHARACTERS:,} characters")
        self.types = self.read_per_token_array("token_type", int, TokenType.NORMAL.value)

    def get_value(self, key: str, default: Any = None) -> Any:
        return self.checkpoint.metadata.get(f"tokenizer.ggml.{key}", default)

    def create_key_error(self, key: str, problem: str = "missing or invalid") -> UserError:
        return UserError(f"{self.checkpoint.path}: tokenizer.ggml.{key} is {problem}. Convert the model again.")

    def read_array(self, key: str, element_type: type[T] | tuple[type[T], ...]) -> list[T]:
        values = self.get_value(key)
        if not isinstance(values, list) or not values or not isinstance(values[0], element_type):
            raise self.create_key_error(key)
        return values

    def read_per_token_array(self, key: str, element_type: type[T] | tuple[type[T], ...], default: T) -> list[T]:
        values = [default] * len(self.tokens) if self.get_value(key) is None else self.read_array(key, element_type)
        if len(values) < len(self.tokens):
            raise self.create_key_error(key)
        return values[: len(self.tokens)]

    def read_token_id(self, role: str, default: int | None = None) -> int | None:
        token_id = self.get_value(key := f"{role}_token_id")
        if token_id is None:
            return default if default is not None and default < len(self.tokens) else None
        if token_id not in UNSET_TOKEN_IDS and not (isinstance(token_id, int) and 0 <= token_id < len(self.tokens)):
            raise self.create_key_error(key, f"out of range for a vocabulary of {len(self.tokens):,} tokens")
        return None if token_id in UNSET_TOKEN_IDS else int(token_id)


@dataclass(frozen=True)
class _TokenizerModel:
    """A tokenizer backend, and its vocabulary type's defaults for the keys that a file omits."""

    backend: tokenizers.Tokenizer
    token_decoder: byte_encoding.TokenDecoder
    add_bos: bool
    bos_id: int | None = None
    eos_id: int | None = None
    requires_bos: bool = False  # whatever the file states: early Gemma 4 files wrongly disable it
    separator_id: int | None = None  # WordPiece ends every text with it


def _build_model(checkpoint: Checkpoint) -> tuple[_Vocabulary, _TokenizerModel]:
    builders = {
        "gpt2": _build_byte_level_bpe,
        "llama": _build_sentence_piece,
        "gemma4": _build_metaspace_bpe,
        "bert": _build_word_piece,
        "t5": _build_unigram,
    }
    model_type = str(checkpoint.metadata.get("tokenizer.ggml.model", "none"))
    if model_type in ("none", "no_vocab"):
        raise UserError(f"{checkpoint.path} has no tokenizer. Pass token ids, or use a file that has one.")
    if model_type not in builders:
        raise UserError(f"{checkpoint.path} has the unsupported tokenizer '{model_type}'. {USE_HF_SUGGESTION}")
    vocabulary = _Vocabulary(checkpoint)
    model = builders[model_type](vocabulary)
    model.backend.add_tokens(list(_iterate_added_tokens(vocabulary)))
    return vocabulary, model


def load_gguf_encoder_backend(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    """Return a backend whose post-processor adds the leading and trailing special tokens that the file specifies."""
    vocabulary, model = _build_model(checkpoint)
    start_id = (
        vocabulary.read_token_id("bos", model.bos_id) if vocabulary.get_value("add_bos_token", model.add_bos) else None
    )
    end_id = model.separator_id
    if end_id is None and vocabulary.get_value("add_eos_token"):
        end_id = vocabulary.read_token_id("eos", model.eos_id)
    special_tokens = {
        name: token_id for name, token_id in (("start", start_id), ("end", end_id)) if token_id is not None
    }
    single = [piece for piece in ("start", "$A", "end") if piece in ("$A", *special_tokens)]
    # RoBERTa's pairs have a second separator, and only one token type.
    separators = ["end"] * (model.separator_id is None)
    second_type = int(vocabulary.get_value("token_type_count") not in (None, 1))
    pair_end = [f"{piece}:{second_type}" for piece in (*separators, "$B", "end") if piece in ("$B", *special_tokens)]
    model.backend.post_processor = processors.TemplateProcessing(
        single, single + pair_end, list(special_tokens.items())
    )
    return model.backend


def load_gguf_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    vocabulary, model = _build_model(checkpoint)
    ids_by_role = {role: vocabulary.read_token_id(role) for role in STOP_TOKEN_ROLES}
    ids_by_role |= {
        "bos": vocabulary.read_token_id("bos", model.bos_id),
        "eos": vocabulary.read_token_id("eos", model.eos_id),
    }
    template_source, tool_use_source = (
        source if isinstance(source := checkpoint.metadata.get(key), str) else None
        for key in ("tokenizer.chat_template", "tokenizer.chat_template.tool_use")
    )
    variables = {
        f"{role}_token": vocabulary.tokens[token_id] for role, token_id in ids_by_role.items() if token_id is not None
    }
    add_bos = model.requires_bos or bool(vocabulary.get_value("add_bos_token", model.add_bos))
    return Tokenizer(
        model.backend,
        model.token_decoder,
        bos_token_id=ids_by_role["bos"],
        add_bos=add_bos,
        add_bos_to_chat=add_bos,  # as in llama.cpp, so a GGUF template may omit BOS
        stop_token_ids=[token_id for role in STOP_TOKEN_ROLES if (token_id := ids_by_role[role]) is not None],
        chat_template=ChatTemplate(template_source, variables, tool_use_source) if template_source else None,
    )


def _iterate_added_tokens(vocabulary: _Vocabulary) -> Iterator[tokenizers.AddedToken]:
    added_token_types = {
        token: token_type
        for token, token_type in zip(vocabulary.tokens, vocabulary.types, strict=True)
        if token_type in ADDED_TOKEN_TYPES
    }
    is_phi3 = added_token_types.keys() >= PHI3_MARKER_TOKENS
    for token, token_type in added_token_types.items():
        rstrip = is_phi3 and token not in RSTRIP_EXEMPT_TOKENS
        is_special = token_type in SPECIAL_TOKEN_TYPES or (is_phi3 and token == "</s>")  # Phi-3 does not mark it
        yield tokenizers.AddedToken(token, rstrip=rstrip, normalized=False, special=is_special)


def _build_byte_level_bpe(vocabulary: _Vocabulary) -> _TokenizerModel:
    pre_tokenizer = str(vocabulary.get_value("pre", "default"))
    if pre_tokenizer == "default" and (len(vocabulary.tokens), vocabulary.tokens[-3:]) == GPT2_VOCAB_FINGERPRINT:
        pre_tokenizer = "gpt-2"
    if pre_tokenizer == "default":
        raise UserError(
            f"{vocabulary.checkpoint.path} has the pre-tokenizer 'default', which does not specify how the model "
            "splits text. Download a newer conversion, or use the model's Hugging Face directory."
        )
    if pre_tokenizer not in PRE_TOKENIZER_CONFIGS:
        raise UserError(
            f"{vocabulary.checkpoint.path} has the unsupported pre-tokenizer '{pre_tokenizer}'."
            f"{suggest_name(pre_tokenizer, PRE_TOKENIZER_CONFIGS)} {USE_HF_SUGGESTION}"
        )
    config = PRE_TOKENIZER_CONFIGS[pre_tokenizer]
    backend = _read_bpe_backend(vocabulary, ignore_merges=config.ignore_merges)
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in config.patterns]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])
    return _TokenizerModel(backend, byte_encoding.decode_byte_level, config.add_bos)


@pause_garbage_collection()
def _read_bpe_backend(vocabulary: _Vocabulary, **bpe_options: Any) -> tokenizers.Tokenizer:
    ids_by_token = {token: token_id for token_id, token in enumerate(vocabulary.tokens)}
    merges = vocabulary.read_array("merges", str)
    # The library reports any other invalid merge, but panics on one that is longer than every token.
    if _get_max_byte_length(merges) > _get_max_byte_length(vocabulary.tokens) + len(" "):
        raise vocabulary.create_key_error("merges")
    with translate_tokenizer_errors(f"tokenizer.ggml.merges of {vocabulary.checkpoint.path}"):
        pairs = [merge.partition(" ")[::2] for merge in merges]
        return tokenizers.Tokenizer(models.BPE(ids_by_token, pairs, **bpe_options))


def _get_max_byte_length(strings: list[str]) -> int:
    return max(map(len, map(str.encode, strings)))


def _build_metaspace_bpe(vocabulary: _Vocabulary) -> _TokenizerModel:
    """Build Gemma 4's tokenizer: SentencePiece's notation, with stored merges and no leading space."""
    backend = _read_bpe_backend(vocabulary, byte_fallback=True)
    backend.normalizer = normalizers.Replace(" ", METASPACE)
    return _TokenizerModel(backend, byte_encoding.decode_sentence_piece, add_bos=True, requires_bos=True)


def _build_unigram(vocabulary: _Vocabulary) -> _TokenizerModel:
    scores: list[float] = vocabulary.read_per_token_array("scores", (float, int), 0.0)
    steps: list[normalizers.Normalizer] = []
    with translate_tokenizer_errors(f"the vocabulary of {vocabulary.checkpoint.path}"):
        pieces = list(zip(vocabulary.tokens, scores, strict=True))
        backend = tokenizers.Tokenizer(models.Unigram(pieces, vocabulary.read_token_id("unknown", 2)))
        if character_map := vocabulary.get_value("precompiled_charsmap"):
            steps.append(normalizers.Precompiled(bytes(byte & 0xFF for byte in character_map)))
    if vocabulary.get_value("remove_extra_whitespaces"):
        steps += [normalizers.Replace(tokenizers.Regex(r"\A +| +\z| (?= )"), "")]
    backend.normalizer = normalizers.Sequence(steps)
    prepend_scheme = "always" if vocabulary.get_value("add_space_prefix") else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
    return _TokenizerModel(backend, byte_encoding.decode_sentence_piece, add_bos=False, eos_id=1)


@pause_garbage_collection()
def _build_sentence_piece(vocabulary: _Vocabulary) -> _TokenizerModel:
    ids_by_token = {token: token_id for token_id, token in enumerate(vocabulary.tokens)}
    unknown_token = vocabulary.tokens[vocabulary.read_token_id("unknown") or 0]
    merges = _derive_merges(vocabulary)
    backend = tokenizers.Tokenizer(models.BPE(ids_by_token, merges, unk_token=unknown_token, byte_fallback=True))
    prefix = [normalizers.Prepend(METASPACE)] if vocabulary.get_value("add_space_prefix", True) else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", METASPACE)])
    return _TokenizerModel(backend, byte_encoding.decode_sentence_piece, add_bos=True, bos_id=1, eos_id=2)


def _derive_merges(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """Return BPE merges equivalent to SentencePiece: every split of a token into two tokens, by descending score."""
    scores: list[float] = vocabulary.read_per_token_array("scores", (float, int), 0.0)
    ids_by_score = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    tokens = [
        vocabulary.tokens[token_id]
        for token_id in ids_by_score
        if vocabulary.types[token_id] not in SPECIAL_TOKEN_TYPES
    ]
    known_tokens = set(vocabulary.tokens)  # most lookups miss, and a set is faster for those than the dict of ids
    return [
        (left, right)
        for token in tokens
        for split_index in range(1, len(token))
        if (right := token[split_index:]) in known_tokens and (left := token[:split_index]) in known_tokens
    ]


def _build_word_piece(vocabulary: _Vocabulary) -> _TokenizerModel:
    def restore_prefix(token: str, token_type: int) -> str:
        """Convert GGUF's word-start marker to WordPiece's `##` continuation prefix."""
        if token_type in ADDED_TOKEN_TYPES or (token.startswith("[") and token.endswith("]")):
            return token
        return token[1:] if token.startswith(METASPACE) else f"##{token}"

    tokens = list(map(restore_prefix, vocabulary.tokens, vocabulary.types))
    unknown_id = vocabulary.read_token_id("unknown", 100)
    if unknown_id is None:
        raise vocabulary.create_key_error("unknown_token_id")
    ids_by_token = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.WordPiece(ids_by_token, unk_token=tokens[unknown_id]))
    backend.normalizer = normalizers.BertNormalizer(lowercase=bool(vocabulary.get_value("normalizer.lowercase", True)))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return _TokenizerModel(
        backend,
        byte_encoding.decode_word_piece,
        add_bos=True,
        bos_id=vocabulary.read_token_id("cls", 101),
        separator_id=vocabulary.read_token_id("seperator", 102),  # GGUF's spelling
    )
