"""The bytes of a text's tokens add up to the text."""

import pytest

from tests.helpers.tokenizer_files import save_tokenizer, special, text_of


@pytest.mark.parametrize("form", ["byte_level", "sentencepiece"])
def test_the_bytes_of_the_tokens_spell_the_text(tmp_path, form):
    config = {"tokenizer_class": "TokenizersBackend"}
    tokenizer = save_tokenizer(tmp_path, form, [special("<|é|>")], tokenizer_config=config)
    sample = "hi yo,  café\n\t語 \x00\x7f\xad Ġ<|é|>"
    text, tokens = text_of(tmp_path), tokenizer.encode(sample).ids
    space = " " * (form == "sentencepiece")  # Its normaliser puts one before the text.
    assert b"".join(map(text.token_bytes, tokens)) == (space + sample).encode()
    assert text.token_bytes(tokenizer.get_vocab_size()) == text.token_bytes(-1) == b""
