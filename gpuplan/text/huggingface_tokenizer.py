"""Loads a tokenizer from a Hugging Face directory: tokenizer.json and its configuration files."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from gpuplan.text import byte_encoding
from gpuplan.text.backend import MAX_VOCAB_SIZE, is_valid_unicode, load_tokenizer_backend, translate_tokenizer_errors
from gpuplan.text.chat_template import ChatTemplate
from gpuplan.text.tokenizer import Tokenizer
from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.huggingface import COMPATIBILITY_TOKENIZER_FILE
from specs.checkpoints.json_files import read_bytes_with_limit, read_optional_json
from specs.support.errors import UserError

TEMPLATE_FILE_NAMES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


def load_hf_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    directory = checkpoint.path
    paths = [directory / "tokenizer.json", directory / COMPATIBILITY_TOKENIZER_FILE]
    backend = load_tokenizer_backend(tokenizer_path := next(filter(Path.is_file, paths), paths[0]))
    settings = read_optional_json(directory / "special_tokens_map.json") | read_optional_json(
        directory / "tokenizer_config.json"
    )
    configs = [read_optional_json(directory / "generation_config.json"), checkpoint.metadata]
    if isinstance(text_config := checkpoint.metadata.get("text_config"), dict):
        configs.append(text_config)
    named_tokens = _get_named_tokens(settings)
    known_ids = {
        name: token_id for name in named_tokens.values() if (token_id := backend.token_to_id(name)) is not None
    }
    added_tokens = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([added_tokens.get(name, name) for name in known_ids])

    def iterate_declared_ids(role: str) -> Iterator[int]:
        if named_tokens.get(f"{role}_token") in known_ids:
            yield known_ids[named_tokens[f"{role}_token"]]
        for config in configs:
            token_ids = config.get(f"{role}_token_id")
            for token_id in token_ids if isinstance(token_ids, list) else [token_ids]:
                if token_id is not None and (type(token_id) is not int or token_id >= MAX_VOCAB_SIZE):
                    raise UserError(
                        f"{directory} has the invalid {role}_token_id {str(token_id)[:80]}. Set it to a token id."
                    )
                if token_id is not None and token_id >= 0:  # some configs use -1 for unset
                    yield token_id

    with translate_tokenizer_errors(tokenizer_path):
        leading_id, trailing_id = _find_enclosing_ids(backend)
    bos_id = next(iterate_declared_ids("bos"), None) if leading_id is None else leading_id
    stop_ids = list(iterate_declared_ids("eos"))
    for name, token_id in (("bos_token", bos_id), ("eos_token", next(iter(stop_ids), None))):
        if name not in settings and token_id is not None and (token := backend.id_to_token(token_id)):
            named_tokens[name] = token
    sources = _read_template_sources(directory, settings)
    source = sources.get("default") or sources.get("tool_use")
    return Tokenizer(
        backend,
        _select_token_decoder(backend, directory),
        bos_token_id=bos_id,
        add_bos=bool(settings.get("add_bos_token", leading_id is not None)),
        add_bos_to_chat=False,  # transformers leaves BOS to the template, and the model was tuned that way
        stop_token_ids=stop_ids,
        chat_template=ChatTemplate(source, named_tokens, sources.get("tool_use")) if source else None,
        source_end_id=trailing_id if checkpoint.metadata.get("is_encoder_decoder") is True else None,
    )


def _get_named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each `*_token` entry of `settings`, which is a string or an object with `content`."""
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {
        key: text
        for key, text in texts.items()
        if key.endswith("_token") and isinstance(text, str) and is_valid_unicode(text)
    }


def _find_enclosing_ids(backend: tokenizers.Tokenizer) -> tuple[int | None, int | None]:
    """Return the ids of the special tokens that tokenizer.json prepends and appends to a text, if any."""
    encoding = backend.encode("a")
    mask = encoding.special_tokens_mask
    return encoding.ids[0] if mask[:1] == [1] else None, encoding.ids[-1] if mask[-1:] == [1] else None


def _select_token_decoder(backend: tokenizers.Tokenizer, directory: Path) -> byte_encoding.TokenDecoder:
    decoder_json = backend.decoder.__getstate__().decode() if backend.decoder is not None else "none"
    if '"ByteLevel"' in decoder_json:
        return byte_encoding.decode_byte_level
    if '"WordPiece"' in decoder_json:
        return byte_encoding.decode_word_piece
    if byte_encoding.METASPACE in decoder_json:
        return byte_encoding.decode_sentence_piece
    if backend.decoder is None:  # the library then puts spaces between tokens
        return byte_encoding.decode_word_piece
    raise UserError(
        f"{directory / 'tokenizer.json'} has the unsupported decoder {decoder_json[:200]}. "
        "Use a model with a byte-level, SentencePiece or WordPiece tokenizer."
    )


def _read_template_sources(directory: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the chat templates by name. A template's own file overrides the settings."""
    # A model that also accepts images may store its template in the processor's settings.
    templates = settings.get("chat_template") or read_optional_json(directory / "chat_template.json").get(
        "chat_template"
    )
    sources = {}
    for template in templates if isinstance(templates, list) else [templates]:
        match template:
            case str(source):
                sources["default"] = source
            case {"name": str(name), "template": str(source)}:
                sources[name] = source
    for name, file_name in TEMPLATE_FILE_NAMES.items():
        if (file := directory / file_name).is_file():
            sources[name] = read_bytes_with_limit(file).decode("utf-8-sig", "replace")
    return sources
