"""Finds a language model from its name, and makes up the inputs for one of its steps."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from kernweave.contract.signature import Signature
from kernweave.frontends.decoder.caches import blank_feeds
from kernweave.frontends.decoder.config import DecoderConfig
from kernweave.frontends.decoder.locating import locate_config
from kernweave.frontends.hub import HUB, parse_address
from kernweave.support.errors import InputError
from kernweave.workload.workload import Workload

_CONTEXT = 512  # the default number of past tokens
_FILE_SUFFIXES = (".onnx", ".gguf", ".json", ".info", ".kw")


def model_file_of(name: str) -> str:
    """Returns the config file of a language model's folder or hub name, or else `name` itself."""
    if name.startswith(HUB):
        is_repository = not parse_address(HUB + name.removeprefix(HUB).partition(":")[0]).path
    else:
        # A mistyped path should be reported as one, and not be sent to the hub.
        path = PurePath(name)
        is_path = os.path.exists(path.parent) or path.suffix in _FILE_SUFFIXES
        is_repository = len(path.parts) == 2 and not is_path
    if not (is_repository or os.path.isdir(name)):
        return name
    return locate_config(name).label


def _step_sizes(workload: Workload, config: DecoderConfig) -> tuple[int, int, int]:
    """Returns the counts of new tokens, past tokens and rows of logits that `--shape` asks for."""
    label, given = workload.source.label, {}
    for name, shape in workload.shapes.items():
        if name not in ("tokens", "past", "wanted") or list(map(type, shape)) != [int]:
            raise InputError(
                f"{label}: a language model's --shape is tokens, past or wanted, with one number"
            )
        given[name] = int(shape[0])
    tokens, wanted = given.get("tokens", 1), given.get("wanted", 1)
    past = given.get("past", max(min(_CONTEXT, config.longest - tokens), 0))
    if not 1 <= wanted <= tokens:
        raise InputError(f"{label}: {tokens} tokens cannot give {wanted} rows of logits")
    if past + tokens > config.longest:
        raise InputError(
            f"{label}: {past + tokens} tokens are more than the model's {config.longest}"
        )
    return tokens, past, wanted


def step_feeds(
    workload: Workload, config: DecoderConfig, signature: Signature
) -> dict[str, np.ndarray]:
    """Returns the inputs of a step with random tokens. By default, the step decodes one token."""
    tokens, past, wanted = _step_sizes(workload, config)
    ranges = {"tokens": (0, config.vocabulary - 1), **workload.ranges}
    spec = next(port.spec for port in signature.inputs if port.name == "tokens")
    numbers = replace(workload, shapes={"tokens": (tokens,)}, ranges=ranges).feeds([spec])
    feeds = blank_feeds(signature, numbers["tokens"], past, wanted)
    # Untouched zeros would all be one page of memory, and so be read faster than a real cache.
    rng = np.random.default_rng(workload.seed)
    for cache in (feeds[name] for name in signature.updated):
        cache[...] = 0 if cache.dtype == np.int8 else rng.standard_normal(cache.shape[-1])
    return feeds
