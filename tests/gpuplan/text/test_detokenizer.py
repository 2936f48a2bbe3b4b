import random

import pytest

from gpuplan.text.detokenizer import stream_text


def test_chunks_contain_only_complete_utf_8_characters(make_tokenizer):
    assert list(stream_text(make_tokenizer(), "a🦙é".encode())) == ["a", "🦙", "é"]


def test_chunks_concatenate_to_decoded_text_with_invalid_bytes_and_unknown_ids(make_tokenizer):
    tokenizer = make_tokenizer()
    candidate_ids = [token_id for token_id in [*range(300), 1 << 40, -1] if token_id not in tokenizer.stop_token_ids]
    rng = random.Random(0)
    for _ in range(200):
        token_ids = rng.choices(candidate_ids, k=20)
        assert "".join(stream_text(tokenizer, token_ids, ["never"])) == tokenizer.decode(token_ids)


@pytest.mark.parametrize("stop_token", ["</s>", "<|im_end|>"])
def test_no_id_is_consumed_after_stop_token(make_tokenizer, get_token_ids, stop_token):
    id_iterator = iter(get_token_ids("a", "b", stop_token, "c"))
    assert "".join(stream_text(make_tokenizer(), id_iterator, ["bc"])) == "ab"
    assert list(id_iterator) == get_token_ids("c")


@pytest.mark.parametrize(
    ("tokens", "stop", "expected_chunks", "unconsumed"),
    [
        (["hello", "Ġhello", "a"], ["lo h"], ["hel"], "a"),
        (["hello", "a"], ["lo", "el"], ["h"], "a"),
        ("aaabc", ["aab"], ["a"], "c"),
        ("abac", ["ac!"], ["ab", "ac"], ""),
        ("ab", [""], ["a", "b"], ""),
        (["a", "<|im_start|>", "b"], ["<|im_start|>"], ["a"], "b"),
    ],
)
def test_buffers_only_possible_stop_string_prefixes(
    make_tokenizer, get_token_ids, tokens, stop, expected_chunks, unconsumed
):
    id_iterator = iter(get_token_ids(*tokens))
    assert list(stream_text(make_tokenizer(), id_iterator, stop)) == expected_chunks
    assert list(id_iterator) == get_token_ids(*unconsumed)


def test_chunk_is_yielded_before_next_id_is_consumed(make_tokenizer):
    id_iterator = iter(b"abc")
    assert next(stream_text(make_tokenizer(), id_iterator, ["x"])) == "a"
    assert bytes(id_iterator) == b"bc"
