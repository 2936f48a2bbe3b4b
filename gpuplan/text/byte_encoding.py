"""Decodes the tokens of each vocabulary type to bytes. A token may contain an incomplete UTF-8 character."""

import re
from collections.abc import Callable

TokenDecoder = Callable[[str], bytes]

METASPACE = "▁"
BYTE_TOKEN_PATTERN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE encodes a printable Latin-1 byte as itself, and the others as U+0100 onwards, in order.
_NON_PRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTES_BY_CHARACTER = {chr(byte): bytes([byte]) for byte in range(256) if byte not in _NON_PRINTABLE_BYTES} | {
    chr(0x100 + index): bytes([byte]) for index, byte in enumerate(_NON_PRINTABLE_BYTES)
}


def decode_byte_level(token: str) -> bytes:
    return b"".join(_BYTES_BY_CHARACTER.get(character) or character.encode() for character in token)


def decode_sentence_piece(token: str) -> bytes:
    if byte_match := BYTE_TOKEN_PATTERN.fullmatch(token):
        return bytes.fromhex(byte_match[1])
    return token.replace(METASPACE, " ").encode()


def decode_word_piece(token: str) -> bytes:
    return (token[2:] if token.startswith("##") else f" {token}").encode()
