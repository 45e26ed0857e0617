"""The bytes that each token adds to a text, which need not be whole characters."""

from __future__ import annotations

import re
from functools import cache

from tokenizers import pre_tokenizers

from kernweave.generation.tokenizer import ModelTokenizer, blaming

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@cache
def _bytes_of_letters() -> dict[str, int]:
    """Byte-level vocabularies write a printable byte as itself, and the others from U+0100 on."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    printable = {x: ord(x) for x in letters if ord(x) < 256}
    others = sorted(set(range(256)) - set(printable.values()))
    return printable | dict(zip(letters[len(printable) :], others, strict=True))


def all_token_bytes(tokenizer: ModelTokenizer) -> list[bytes]:
    """Returns the bytes of each token within a text. An added token, special or not, is spelled."""
    backend = tokenizer.backend
    names = {number: name for name, number in backend.get_vocab().items()}
    added = backend.get_added_tokens_decoder()

    def decoded(*pieces: str) -> str:
        return str(backend.decoder.decode([*pieces])) if backend.decoder else " ".join(pieces)

    with blaming(tokenizer.label, "it cannot decode its tokens"):
        letters = _bytes_of_letters() if decoded("aĠb") == "a b" else {}
        has_byte_tokens = decoded("<0x41>") == "A"
        lead = len(decoded("a"))  # Decoders strip the space before the first token only.

        def spelled(number: int) -> bytes:
            name = names.get(number, "")
            if has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(name)):
                return bytes.fromhex(byte[1])
            if letters:
                is_encoded = number not in added and all(map(letters.__contains__, name))
                return bytes(map(letters.__getitem__, name)) if is_encoded else name.encode()
            return (name and decoded("a", name)[lead:]).encode()

        return [spelled(number) for number in range(max(names, default=-1) + 1)]
