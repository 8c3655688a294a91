"""The alphabet in which byte-level tokenizers spell their tokens."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))

# Printable bytes stand for themselves, and the rest take the code points from 256 up.
CHAR_OF_BYTE = {b: chr(b) for b in _PRINTABLE} | {b: chr(256 + i) for i, b in enumerate(_OTHERS)}
BYTE_OF_CHAR = {char: byte for byte, char in CHAR_OF_BYTE.items()}
