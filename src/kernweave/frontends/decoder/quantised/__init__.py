"""Quantised checkpoints in Hugging Face's layout, which `quantization_config` describes.

A weight's own tensors show whether it is quantised and, if the config has several schemes, by
which. So the config's lists and patterns of modules to include or ignore are never matched.
Activations are not rounded as a checkpoint proposes, and its scales for them go unused.
"""

from __future__ import annotations

from collections.abc import Callable

from kernweave.frontends.decoder.options import Options, one_of
from kernweave.frontends.decoder.quantised.awq import Awq
from kernweave.frontends.decoder.quantised.compressed_tensors import CompressedTensors
from kernweave.frontends.decoder.quantised.fp8 import Fp8
from kernweave.frontends.decoder.quantised.gptq import Gptq
from kernweave.frontends.decoder.quantised.mxfp4 import Mxfp4
from kernweave.frontends.decoder.storage import Quantisation
from kernweave.support.errors import UnsupportedError
from kernweave.support.json_fields import Field

_METHODS: dict[str, Callable[[Field], Quantisation]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}


def read_quantisation(options: Options) -> Quantisation | None:
    names = ("quantization_config", "compression_config")  # The second is an older name.
    given = (level.get(name) for name in names for level in (options.root, options.own))
    config = next((x for x in given if x.value), None)
    if config is None:
        return None
    is_older = config.get("load_in_4bit").value or config.get("load_in_8bit").value
    method = config.get("quant_method", "bitsandbytes" if is_older else None)
    if method.value is None:
        config.fail("it names no quant_method, which is not supported", UnsupportedError)
    return _METHODS[one_of(method, _METHODS)](config)
