"""A synthetic byte-level BPE vocabulary of any size: bytes, letter sequences, then three special tokens."""

from itertools import count, islice, product
from string import ascii_lowercase

import gguf

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def add_vocabulary(writer: gguf.GGUFWriter, vocab_size: int) -> None:
    """Add a tokenizer of `vocab_size` tokens. Token i is byte i, for i below 256."""
    byte_to_char = gguf.vocab.bytes_to_unicode()
    normal_token_count = vocab_size - len(SPECIAL_TOKENS)
    if normal_token_count <= len(byte_to_char):  # too few tokens to encode arbitrary text
        writer.add_tokenizer_model("none")
        return
    initials = byte_to_char[ord(" ")] + ascii_lowercase
    letter_sequences = (letters for length in count(1) for letters in product(initials, *[ascii_lowercase] * length))
    words = ["".join(letters) for letters in islice(letter_sequences, normal_token_count - len(byte_to_char))]
    token_types = [gguf.TokenType.NORMAL.value] * normal_token_count + [gguf.TokenType.CONTROL.value] * len(
        SPECIAL_TOKENS
    )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*(byte_to_char[byte] for byte in range(256)), *words, *SPECIAL_TOKENS])
    writer.add_token_types(token_types)
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(normal_token_count)
    writer.add_eos_token_id(vocab_size - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)
