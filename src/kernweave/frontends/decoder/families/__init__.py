"""The families of language models, one to a file, and the table that finds a config's family."""

from __future__ import annotations

from kernweave.frontends.decoder.config import DecoderConfig
from kernweave.frontends.decoder.families.gemma import Gemma2, Gemma3
from kernweave.frontends.decoder.families.gpt_oss import GptOss
from kernweave.frontends.decoder.families.granite import Granite, Granite4, GraniteMoe
from kernweave.frontends.decoder.families.llama import Llama
from kernweave.frontends.decoder.families.mistral import Mistral, Mixtral
from kernweave.frontends.decoder.families.olmo2 import Olmo2
from kernweave.frontends.decoder.families.phi3 import Phi3
from kernweave.frontends.decoder.families.qwen2 import Qwen2
from kernweave.frontends.decoder.families.qwen3 import Qwen3, Qwen3Moe
from kernweave.frontends.decoder.families.qwen3_5 import Qwen35, Qwen35Moe
from kernweave.frontends.decoder.families.qwen3_next import Qwen3Next
from kernweave.frontends.decoder.families.qwen4 import Qwen4, Qwen4Exp
from kernweave.frontends.decoder.families.smollm3 import SmolLM3
from kernweave.frontends.decoder.options import Options, one_of
from kernweave.support.json_fields import Field

FAMILIES: dict[str, type[DecoderConfig]] = {
    "llama": Llama,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": Granite4,
    "ministral": Mistral,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "olmo2": Olmo2,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen4_text": Qwen4,
    "qwen4_exp_text": Qwen4Exp,
    "smollm3": SmolLM3,
}
# The types that have a vision tower. Their text model is used alone.
_WITH_VISION = [kind.removesuffix("_text") for kind in FAMILIES if kind.endswith("_text")]


def read_config(root: Field) -> DecoderConfig:
    kind, own = one_of(root["model_type"], [*FAMILIES, *_WITH_VISION]), root
    if kind in _WITH_VISION:
        kind, own = f"{kind}_text", root["text_config"]
    family = FAMILIES[kind]
    return family(Options(root, own, family.defaults))
