from functools import cache
from pathlib import Path

import pytest
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from gpuplan.text.chat_format import ChatFormat
from gpuplan.text.loader import load_tokenizer
from specs.checkpoints.checkpoint import Checkpoint
from tests.support.chat.chat_templates import load_template_model

MERGES = ["h e", "l l", "he ll", "hell o", "Ġ hello", "1 2", "12 3", "123 4", "< |"]
SPECIAL_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TOKENS = [
    *(bytes_to_unicode()[byte] for byte in range(256)),
    *(merge.replace(" ", "") for merge in MERGES),
    "unmerged",
    "<think>",
    *SPECIAL_TOKENS,
]


@pytest.fixture
def get_token_ids():
    """Return a function that maps tokens to their ids in `make_tokenizer`'s vocabulary."""
    return lambda *tokens: [TOKENS.index(token) for token in tokens]


@pytest.fixture
def make_tokenizer():
    """Return a factory of GGUF tokenizers in which token i is byte i. Keywords override `tokenizer.ggml.*` keys."""

    def build_tokenizer(template=None, **overrides):
        types = {"<think>": TokenType.USER_DEFINED} | dict.fromkeys(SPECIAL_TOKENS, TokenType.CONTROL)
        fields = {
            "model": "gpt2",
            "pre": "gpt-2",
            "tokens": TOKENS,
            "token_type": [types.get(token, TokenType.NORMAL) for token in TOKENS],
            "merges": MERGES,
            "bos_token_id": TOKENS.index("<s>"),
            "eos_token_id": TOKENS.index("</s>"),
        } | overrides
        metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}
        metadata["tokenizer.chat_template"] = template
        return load_tokenizer(Checkpoint("gguf", Path("m.gguf"), "demo", metadata, {}))

    return build_tokenizer


@pytest.fixture(scope="session")
def get_chat_format(tmp_path_factory):
    """Return a function from a template's path or bundled name to its ChatFormat."""
    return cache(lambda template: ChatFormat(load_template_model(tmp_path_factory.mktemp("chat"), template).tokenizer))
