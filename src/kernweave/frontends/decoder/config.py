"""Reads what a config.json says about a model's arithmetic, and refuses unsupported options."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from kernweave.support.errors import UnsupportedError
from kernweave.support.json_fields import Field
from kernweave.support.limits import LARGEST_CONFIG_SIZE, MOST_LAYERS

_QSA_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "hc_count": 4,
    "hc_lowrank": 320,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "full_attention_interval": 4,
}
_INDEXER_DEFAULTS = {
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_EXPERT_DEFAULTS = {
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
# Each model type, with the sizes that its configs may leave out.
_FAMILIES: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "qwen4_text": _QSA_DEFAULTS | _INDEXER_DEFAULTS,
    "qwen4_exp_text": _QSA_DEFAULTS | _EXPERT_DEFAULTS,
}
_WITH_VISION = ("qwen4", "qwen4_exp")  # whose text model is used alone
_MUST_BE_OFF = ("quantization_config", "use_sliding_window", "rope_interleaved", "ple_layer_ids")
LINEAR = "linear_attention"


@dataclass(frozen=True)
class Indexer:
    """The part of QSA that scores blocks of the KV cache for each token."""

    heads: int
    width: int
    ratio: int  # tokens in a block
    budget: int  # the most tokens that a query's chosen blocks hold


@dataclass(frozen=True)
class DeltaNet:
    """The sizes of a Gated DeltaNet layer, which is a form of linear attention."""

    key_heads: int
    key_width: int
    value_heads: int
    value_width: int
    taps: int  # of the causal convolution
    gate: str  # the output gate's activation

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_width, self.value_width


@dataclass(frozen=True)
class Experts:
    """The sizes of a mixture of experts."""

    count: int
    chosen: int  # for each token
    width: int
    normalised: bool  # whether the chosen experts' weights are scaled to sum to 1


@dataclass(frozen=True)
class Streams:
    """Hyper-connections: `count` residual streams, mixed through a projection of low `rank`."""

    count: int
    rank: int


@dataclass(frozen=True, eq=False)
class DecoderConfig:
    """Everything in a config that decides the graph."""

    vocabulary: int
    width: int
    mlp_width: int  # of the shared expert, where there are experts
    is_recurrent: tuple[bool, ...]  # for each layer
    heads: int
    kv_heads: int
    head_width: int
    epsilon: float
    frequencies: np.ndarray  # of the rotary embedding, in radians a position
    longest: int  # the most tokens in a sequence
    ties_embeddings: bool
    biased: Collection[str]  # the projections that have a bias
    norms_heads: bool  # whether each head's query and key pass through an RMSNorm
    indexer: Indexer | None
    delta_net: DeltaNet | None
    experts: Experts | None
    streams: Streams | None


def _refuse(option: Field, supported: Collection[str] = ()) -> NoReturn:
    choices = f"; Kernweave takes {', '.join(supported)}" if supported else ""
    what = repr(option.value) if isinstance(option.value, str) else "this option"
    option.fail(f"{what} is not supported{choices}", UnsupportedError)


def _one_of(option: Field, supported: Collection[str]) -> str:
    return option.text() if option.text() in supported else _refuse(option, supported)


def _positive(option: Field) -> float:
    return option.number() if 0 < option.number() < 1e30 else option.expect("a positive number")


class _Options:
    """The text model's options, with its family's defaults filled in."""

    def __init__(self, root: Field) -> None:
        kind = _one_of(root["model_type"], [*_FAMILIES, *_WITH_VISION])
        self.own = root["text_config"] if kind in _WITH_VISION else root
        self.family = f"{kind}_text" if kind in _WITH_VISION else kind
        self._defaults = {"max_position_embeddings": 32768, **_FAMILIES[self.family]}
        for option in (level.get(name) for level in (root, self.own) for name in _MUST_BE_OFF):
            if option.value:
                _refuse(option)

    def field(self, name: str, default: int | None = None) -> Field:
        default = self._defaults.get(name, default)
        return self.own[name] if default is None else self.own.get(name, default)

    def size(self, name: str, default: int | None = None, multiple_of: int = 1) -> int:
        option = self.field(name, default)
        if option.integer(1) > (
            MOST_LAYERS if name == "num_hidden_layers" else LARGEST_CONFIG_SIZE
        ):
            option.fail(f"{option.value} is too large", UnsupportedError)
        if option.integer() % multiple_of:
            option.expect(f"a multiple of {multiple_of}")
        return option.integer()

    def flag(self, name: str, default: bool = False) -> bool:
        return self.own.get(name, default).flag()


def _frequencies(options: _Options, head_width: int, may_be_partial: bool) -> np.ndarray:
    """Returns the rotary embedding's frequencies, in float32 as the models were trained with."""
    own = options.own
    rope = own.get("rope_scaling" if own.get("rope_scaling").value else "rope_parameters", {})
    for member in rope.members().values():
        if isinstance(member.value, dict):  # one set of parameters for each type of layer
            _refuse(member)

    def option(name: str, default: Any) -> Field:
        return own.get(name, default) if rope.get(name).value is None else rope[name]

    share = option("partial_rotary_factor", 1)
    if _positive(share) != 1 and not may_be_partial:
        _refuse(share)
    rotated = int(head_width * _positive(share))
    if rotated % 2 or not 0 < rotated <= head_width:
        share.fail(
            f"it would rotate {rotated} of a head's {head_width} features, not pairs of them"
        )
    powers = np.arange(0, rotated, 2, dtype=np.float32) / rotated
    unscaled = 1 / (_positive(option("rope_theta", 1e4)) ** powers.astype(float)).astype(np.float32)
    named = rope.get("type" if rope.get("rope_type").value is None else "rope_type", "default")
    kind = _one_of(named, ("default", "linear", "llama3"))
    if kind == "default":
        return np.asarray(unscaled)
    slowed = unscaled / _positive(rope["factor"])
    if kind == "linear":
        return np.asarray(slowed)
    low, high = (_positive(rope[f"{end}_freq_factor"]) for end in ("low", "high"))
    if high <= low:
        rope["high_freq_factor"].expect(f"more than {low}")
    trained = option("original_max_position_embeddings", options.size("max_position_embeddings"))
    turns = _positive(trained) * unscaled / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray((1 - kept) * slowed + kept * unscaled)


def _recurrent_layers(options: _Options, is_qsa: bool) -> tuple[bool, ...]:
    """Returns, for each layer, whether it has linear attention in place of full attention."""
    count, listed = options.size("num_hidden_layers"), options.own.get("layer_types")
    if listed.value is None:
        interval = options.size("full_attention_interval") if is_qsa else 1
        return tuple((layer + 1) % interval != 0 for layer in range(count))
    if len(listed.elements()) != count:
        listed.fail(f"it lists {len(listed.elements())} layers, but num_hidden_layers is {count}")
    kinds = ["full_attention", *["indexed_attention", LINEAR] * is_qsa]
    return tuple(_one_of(kind, kinds) == LINEAR for kind in listed.elements())


def _indexer(options: _Options, rotated: int) -> Indexer:
    if options.size("indexer_kv_heads") != 1:
        options.field("indexer_kv_heads").expect("1")
    width, ratio = options.size("indexer_head_dim"), options.size("indexer_compress_ratio")
    if width < rotated:
        options.field("indexer_head_dim").expect(
            f"at least the {rotated} features that are rotated"
        )
    budget = options.size("indexer_budget", multiple_of=ratio)
    return Indexer(options.size("indexer_n_heads"), width, ratio, budget)


def _delta_net(options: _Options) -> DeltaNet:
    key_heads = options.size("linear_num_key_heads")
    return DeltaNet(
        key_heads,
        options.size("linear_key_head_dim"),
        options.size("linear_num_value_heads", multiple_of=key_heads),
        options.size("linear_value_head_dim"),
        options.size("linear_conv_kernel_dim"),
        _one_of(options.own.get("output_gate_type", "silu"), ("silu", "sigmoid")),
    )


def _experts(options: _Options) -> Experts:
    count, chosen = options.size("num_experts"), options.size("num_experts_per_tok")
    if chosen > count:
        options.field("num_experts_per_tok").expect(f"at most the {count} experts")
    width = options.size("moe_intermediate_size")
    return Experts(count, chosen, width, options.flag("norm_topk_prob", True))


def _biased(options: _Options) -> list[str]:
    """Returns the names of the projections that have a bias."""
    if options.family == "qwen2":
        return ["q_proj", "k_proj", "v_proj"]
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"] * options.flag("attention_bias")
    in_mlp = options.family == "llama" and options.flag("mlp_bias")
    return attention + ["gate_proj", "up_proj", "down_proj"] * in_mlp


def read_config(root: Field) -> DecoderConfig:
    options = _Options(root)
    is_qsa, has_experts = options.family.startswith("qwen4"), options.family == "qwen4_exp_text"
    _one_of(options.own.get("hidden_act", "silu"), ("silu",))
    width, heads = options.size("hidden_size"), options.size("num_attention_heads")
    kv_heads = options.size("num_key_value_heads", heads)
    head_width = options.size("head_dim", width // heads)
    frequencies = _frequencies(options, head_width, is_qsa)
    recurrent = _recurrent_layers(options, is_qsa)
    mlp_option = "shared_expert_intermediate_size" if has_experts else "intermediate_size"
    return DecoderConfig(
        vocabulary=options.size("vocab_size"),
        width=width,
        mlp_width=options.size(mlp_option),
        is_recurrent=recurrent,
        heads=options.size("num_attention_heads", multiple_of=kv_heads),
        kv_heads=kv_heads,
        head_width=head_width,
        epsilon=_positive(options.own.get("rms_norm_eps", 1e-6)),
        frequencies=frequencies,
        longest=options.size("max_position_embeddings"),
        ties_embeddings=root.get("tie_word_embeddings", options.flag("tie_word_embeddings")).flag(),
        biased=_biased(options),
        norms_heads=is_qsa or options.family == "qwen3",
        indexer=_indexer(options, 2 * len(frequencies)) if is_qsa and not all(recurrent) else None,
        delta_net=_delta_net(options) if any(recurrent) else None,
        experts=_experts(options) if has_experts else None,
        streams=Streams(*map(options.size, ("hc_count", "hc_lowrank"))) if is_qsa else None,
    )
