"""Reads the sampling options that a model's makers recommend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kernweave.generation.sampling import Sampling
from kernweave.support.errors import InputError
from kernweave.support.json_fields import Field

_CONFIG_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_CONFIG_NAMES_OF_VLLM = ("presence_penalty", "frequency_penalty")
_GGUF_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


def _sampling(start: Sampling, fields: Mapping[str, Field]) -> Sampling:
    for name, field in fields.items():
        if field.value is not None:
            try:
                start = replace(start, **{name: field.value})
            except InputError as error:
                field.fail(str(error))
    return start


def sampling_in_config(config: Field) -> Sampling:
    """Reads generation_config.json. A model that asks for no sampling is greedy."""
    fields = {name: config.get(name) for name in _CONFIG_NAMES + _CONFIG_NAMES_OF_VLLM}
    do_sample = config.get("do_sample")
    if do_sample.value is None:
        return _sampling(Sampling(), fields)
    if do_sample.flag():
        return _sampling(Sampling(temperature=1, top_k=50), fields)  # transformers' defaults
    return replace(_sampling(Sampling(), fields), temperature=0)


def sampling_in_gguf(keys: Field) -> Sampling:
    """Reads a GGUF file's copy of those options, which has no `do_sample`."""
    fields = {x: keys.get(f"general.sampling.{_GGUF_NAMES.get(x, x)}") for x in _CONFIG_NAMES}
    samples = any(fields[name].value is not None for name in ("top_k", "top_p", "min_p"))
    return _sampling(Sampling(temperature=float(samples)), fields)
