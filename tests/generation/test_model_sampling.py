"""The sampling defaults that a model's files give."""

import pytest

from kernweave.generation.gguf_text import GgufText
from kernweave.generation.model_sampling import sampling_in_config
from kernweave.generation.sampling import Sampling
from kernweave.support.errors import ModelError
from kernweave.support.json_fields import Field


def of_config(**options):
    return sampling_in_config(Field(options, "generation_config.json", ModelError))


def test_a_config_samples_only_if_it_asks_to():
    assert of_config(top_k=None) == Sampling()
    assert of_config(do_sample=True, top_p=0.9) == Sampling(1, 50, 0.9)
    assert of_config(do_sample=True, top_k=0) == Sampling(1)
    assert of_config(temperature=0.6) == Sampling(0.6)
    penalty = {"repetition_penalty": 1.1}
    assert of_config(do_sample=False, temperature=0.6, **penalty) == Sampling(**penalty)


def test_a_bad_option_is_named_with_its_file():
    with pytest.raises(ModelError, match="generation_config.json: top_p"):
        of_config(top_p=7)


def test_a_gguf_file_has_its_own_names():
    keys = {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}
    assert GgufText(Field(keys, "a.gguf", ModelError)).sampling == Sampling(0.5, 20)
    assert GgufText(Field({}, "a.gguf", ModelError)).sampling == Sampling()
