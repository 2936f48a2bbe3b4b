"""Wraps the `tokenizers` library, and reports its failures as errors in the tokenizer file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import tokenizers

from specs.checkpoints.json_files import check_json_value_count, read_bytes_with_limit
from specs.support.errors import UserError

# About twice the size of 260,000 tokens and their merges.
MAX_FILE_BYTES = 64 << 20
MAX_FILE_VALUES = 1 << 22
MAX_TOKEN_CHARACTERS = 4096  # several steps are quadratic in the token length
MAX_VOCAB_SIZE = 1 << 21
ENCODE_BATCH_SIZE = 1024  # the library allocates about 300 bytes per output token
INITIAL_PREFIX_CHARACTERS = 1 << 16


@contextmanager
def translate_tokenizer_errors(source_name: object) -> Iterator[None]:
    """Convert a `tokenizers` failure to a UserError that names `source_name`.

    The library raises plain Exception, and on a panic a BaseException subclass that cannot be imported.
    """
    try:
        yield
    except (UserError, OSError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise UserError(
            f"Cannot read {source_name} ({str(error)[:200]}). Download it again, or upgrade tokenizers."
        ) from None


def load_tokenizer_backend(path: Path) -> tokenizers.Tokenizer:
    """Load the tokenizer at `path`, with padding and truncation disabled."""
    if not path.is_file():
        raise UserError(
            f"{path.parent} has no {path.name}. Download it, or write it with transformers' save_pretrained."
        )
    check_json_value_count(data := read_bytes_with_limit(path, MAX_FILE_BYTES), path, MAX_FILE_VALUES)
    with translate_tokenizer_errors(path):
        backend = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
    backend.no_padding()
    backend.no_truncation()
    return backend


def iterate_encodings(
    backend: tokenizers.Tokenizer, inputs: Sequence[str | tuple[str, str]], *, add_special_tokens: bool
) -> Iterator[tokenizers.Encoding]:
    """Yield the encoding of each text or text pair. Unlike the library's `encode`, this releases the GIL."""
    for start in range(0, len(inputs), ENCODE_BATCH_SIZE):
        with translate_tokenizer_errors("the model's tokenizer"):
            batch = inputs[start : start + ENCODE_BATCH_SIZE]
            encodings = backend.encode_batch_fast(batch, add_special_tokens=add_special_tokens)
        yield from encodings


def encode_texts(backend: tokenizers.Tokenizer, texts: Sequence[str], *, add_special_tokens: bool) -> list[list[int]]:
    """Return the token ids of each of `texts`."""
    return [encoding.ids for encoding in iterate_encodings(backend, texts, add_special_tokens=add_special_tokens)]


def find_sufficient_prefix(backend: tokenizers.Tokenizer, text: str, token_count: int) -> str:
    """Return a prefix of `text` with far more than `token_count` tokens, or all of `text`.

    This bounds the cost of encoding an overlong text.
    """
    length = INITIAL_PREFIX_CHARACTERS
    while length < len(text) // 2:
        # Truncation changes the tokens of the last word; the margin covers that.
        if (
            len(encode_texts(backend, [text[:length]], add_special_tokens=False)[0])
            > 2 * token_count + MAX_TOKEN_CHARACTERS
        ):
            return text[:length]
        length *= 2
    return text


def is_valid_unicode(text: str) -> bool:
    """Return False if `text` has a lone surrogate, which JSON allows and the library rejects."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
