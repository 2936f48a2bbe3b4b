import pytest
from gguf import TokenType

from gpuplan.text.pre_tokenizers import PRE_TOKENIZER_CONFIGS
from specs.support.errors import UserError


@pytest.mark.parametrize("family", PRE_TOKENIZER_CONFIGS)
def test_every_family_round_trips(make_tokenizer, family):
    tokenizer = make_tokenizer(pre=family)
    text = " hello, I'LL\tpay 12345 €\r\n\n 日本語 🦙 e\u0301 \x00<s> <think>  "
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("family", "text", "tokens"),
    [
        ("gpt-2", "hello hello", ["hello", "Ġhello"]),
        ("gpt-2", "1234", ["1234"]),
        ("llama-bpe", "1234", ["123", "4"]),
        ("qwen2", "1234", "1234"),
        ("smollm", "1234", "1234"),
        ("llama-bpe", "unmerged", ["unmerged"]),
        ("qwen2", "unmerged", "unmerged"),
    ],
)
def test_pre_tokenizer_family_determines_splits(make_tokenizer, get_token_ids, family, text, tokens):
    assert make_tokenizer(pre=family).encode(text) == get_token_ids(*tokens)


def test_special_tokens_match_only_in_prompts(make_tokenizer, get_token_ids):
    tokenizer = make_tokenizer()
    assert tokenizer.encode("<|im_end|><think>") == get_token_ids("<|", *"im_end|>", "<think>")
    assert tokenizer.encode_prompt("<|im_end|><think>") == get_token_ids("<|im_end|>", "<think>")


@pytest.mark.parametrize(
    ("metadata_overrides", "text", "tokens"),
    [
        ({}, "a", ["a"]),
        ({}, "", ["<s>"]),
        ({"add_bos_token": True}, "a", ["<s>", "a"]),
        ({"add_bos_token": True}, "<s>a", ["<s>", "a"]),
        ({"pre": "llama-bpe"}, "a", ["<s>", "a"]),
        ({"pre": "llama-bpe", "add_bos_token": False}, "a", ["a"]),
    ],
)
def test_bos_is_added_if_required_and_absent(make_tokenizer, get_token_ids, metadata_overrides, text, tokens):
    assert make_tokenizer(**metadata_overrides).encode_prompt(text) == get_token_ids(*tokens)


def test_empty_prompt_requires_bos(make_tokenizer):
    with pytest.raises(UserError, match="prompt is empty"):
        make_tokenizer(bos_token_id=None).encode_prompt("")


def test_rejects_invalid_unicode(make_tokenizer):
    with pytest.raises(UserError, match="UTF-8"):
        make_tokenizer().encode("caf\udce9")


def test_stop_tokens_are_declared_or_recognized_by_name(make_tokenizer, get_token_ids):
    assert make_tokenizer(eot_token_id=7).stop_token_ids == {7, *get_token_ids("</s>", "<|im_end|>")}


def test_sentence_piece_merges_by_score_and_uses_byte_fallback(make_tokenizer):
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 2, *[TokenType.NORMAL] * 7]
    scores = [0.0] * 9 + [-2.0, -1.0, -3.0]
    tokenizer = make_tokenizer(
        model="llama", tokens=tokens, token_type=types, scores=scores, bos_token_id=None, eos_token_id=None
    )
    token_ids = tokenizer.encode_prompt("abc é")
    assert [tokens[token_id] for token_id in token_ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(token_ids) == " abc é"
    assert tokenizer.stop_token_ids == {2}


def test_phi3_role_tokens_strip_trailing_whitespace(make_tokenizer):
    tokens = ["<unk>", "<s>", "</s>", "\n", "▁", "a", "<|assistant|>", "<|end|>", "<|placeholder1|>"]
    types = [TokenType.CONTROL if token.startswith("<") else TokenType.NORMAL for token in tokens]

    def tokenize_prompt(vocab_size):
        metadata_overrides = {
            "tokens": tokens[:vocab_size],
            "token_type": types[:vocab_size],
            "bos_token_id": 1,
            "eos_token_id": 7,
        }
        return [
            tokens[token_id]
            for token_id in make_tokenizer(model="llama", **metadata_overrides).encode_prompt("<s>\n<|end|>\n a")
        ]

    assert tokenize_prompt(9) == ["<s>", "▁", "\n", "<|end|>", "▁", "a"]
    assert tokenize_prompt(8) == ["<s>", "▁", "\n", "<|end|>", "▁", "\n", "▁", "a"]


def test_word_piece_folds_case_and_accents(make_tokenizer):
    tokens = ["[UNK]", "[CLS]", "▁cafe", "s", "▁!"]
    metadata_overrides = {"unknown_token_id": 0, "cls_token_id": 1, "bos_token_id": None, "eos_token_id": 2**32 - 1}
    tokenizer = make_tokenizer(model="bert", tokens=tokens, token_type=[3, 3, 1, 1, 1], **metadata_overrides)
    assert tokenizer.encode_prompt("Cafés! tea") == [1, 2, 3, 4, 0]


@pytest.mark.parametrize(
    ("metadata_overrides", "message"),
    [
        ({"pre": "martian"}, "pre-tokenizer 'martian'"),
        ({"pre": None}, "pre-tokenizer 'default'"),
        ({"model": "rwkv"}, "tokenizer 'rwkv'"),
        ({"model": "none"}, "has no tokenizer"),
        ({"model": None}, "has no tokenizer"),
        ({"tokens": [1, 2]}, "ggml.tokens"),
        ({"token_type": [1]}, "ggml.token_type"),
        ({"tokens": ["a" * 5000]}, "ggml.tokens"),
        ({"eos_token_id": 9999}, "ggml.eos_token_id"),
        ({"merges": None}, "ggml.merges"),
        ({"merges": ["unmerged unmerged"]}, "ggml.merges"),
        ({"merges": ["unm erged"]}, "ggml.merges"),
        ({"merges": ["unm"]}, "ggml.merges"),
        ({"tokens": ["a", "b", "é"], "token_type": None, "merges": ["é a"]}, "ggml.merges"),
    ],
)
def test_rejects_invalid_or_unsupported_tokenizer_metadata(make_tokenizer, capfd, metadata_overrides, message):
    with pytest.raises(UserError, match=message):
        make_tokenizer(**metadata_overrides)
    assert "panicked" not in capfd.readouterr().err
