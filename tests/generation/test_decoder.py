"""Encoding, decoding and stop strings, on a tiny model with a token for each byte."""

import numpy as np
import pytest
import transformers

import kernweave
from tests.generation.test_text import MESSAGES, original  # noqa: F401


@pytest.fixture(scope="module")
def decoder(original):  # noqa: F811
    return kernweave.Decoder(original)


def test_encoding_and_decoding_are_those_of_transformers(decoder, original):  # noqa: F811
    theirs, text = (
        transformers.PreTrainedTokenizerFast.from_pretrained(original),
        "d\xe9j\xe0<end> vu",
    )
    tokens = theirs(text)["input_ids"]
    assert decoder.encode(text) == tokens
    assert decoder.decode(np.array(tokens), special_tokens=True) == text
    assert decoder.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True) != text
    assert (decoder.encode(""), decoder.decode([])) == ([], "")
    assert decoder.decode(np.int64(tokens[0])) == decoder.decode(tokens[0]) == "d"
    want = theirs.apply_chat_template(MESSAGES[1:], add_generation_prompt=True)["input_ids"]
    assert decoder.encode(MESSAGES[1:]) == decoder.encode("hi", chat=True) == want
    with pytest.raises(kernweave.KernweaveError, match="index 257 is out of range"):
        decoder.decode([257])
    with pytest.raises(kernweave.KernweaveError, match="only text or a list of chat messages"):
        decoder.encode([1, 2])


def test_a_stop_string_ends_a_reply_and_is_never_streamed(decoder):
    letters = dict.fromkeys(decoder.encode("abcdefgh"), 50)
    options = {"logit_bias": letters, "temperature": 2, "seed": 1, "max_tokens": 60}
    whole = decoder.generate("hi", **options).read()
    stop = whole[30:34]
    reply = decoder.generate("hi", stop=stop, **options)
    (batched,) = decoder.generate_many(["hi"], stop=["zz", stop], **options)
    assert "".join(reply) == reply.text == batched.text == whole[: whole.index(stop)]
    assert decoder.decode(reply.tokens) == reply.text + stop and batched.tokens == reply.tokens
    assert reply.report["stop_reason"] == batched.report["stop_reason"] == "stop"
    assert reply.state.tokens == decoder.encode("hi", chat=True) + reply.tokens[:-1]
