"""The rotary position embedding (RoPE) of a language model, and its scalings for long contexts.

Frequencies are computed in float32, as the models were trained with.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernweave.frontends.decoder.options import Options, one_of, positive, refuse
from kernweave.frontends.decoder.step import Step
from kernweave.ir.graph import FLOAT32, Node
from kernweave.ir.origin import Origin
from kernweave.lowerings.rotary import rotary_embedding
from kernweave.support.json_fields import Field
from kernweave.support.limits import LARGEST_CONFIG_SIZE

_TRAINED = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rotary:
    """Rotates pairs of a head's features, by angles that grow with the position."""

    frequencies: tuple[float, ...]  # in radians a position
    gain: float = 1.0  # multiplies the rotated features
    reach: int = 0  # the context that the scaling is made for, if it states one
    # LongRoPE uses other frequencies throughout a sequence that has more tokens than `switch`.
    switch: int | None = None
    long_frequencies: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        """The number of features that are rotated."""
        return 2 * len(self.frequencies)

    def __call__(self, step: Step, x: Node, positions: Node) -> Node:
        """Rotates [rows, heads, width], given each row's position."""
        b, column = step.b, (x.shape[0], 1, 1)
        with b.attributed_to((Origin.part("rotary_emb"),)):
            frequencies = b.constant(self.frequencies, FLOAT32)
            if self.switch is not None:
                is_long = b.reshape(step.sequences.is_longer_than(self.switch), column)
                long = b.constant(self.long_frequencies, FLOAT32)
                frequencies = b.apply("select", is_long, long, frequencies)
            angles = b.apply("mul", b.cast(b.reshape(positions, column), FLOAT32), frequencies)
            cosines, sines = (
                b.emit("copy", step.scaled(b.apply(op, angles), self.gain)) for op in ("cos", "sin")
            )
        return rotary_embedding(b, x, cosines, sines, self.size, whole_pairs=True)


def _floats(values: np.ndarray) -> tuple[float, ...]:
    return tuple(values.astype(np.float32).tolist())


@dataclass(frozen=True)
class _Scaling:
    """The parameters of a scaling, and the frequencies that it starts from."""

    options: Options
    given: Field
    base: float
    unscaled: np.ndarray

    def number(self, name: str, default: float) -> float:
        return positive(self.given.get(name, default))

    @property
    def trained(self) -> float:
        """The context that the model was first trained for. Phi-3 states it at the top level."""
        if self.options.is_set(_TRAINED):
            return self.options.size(_TRAINED)
        return self.number(_TRAINED, self.options.size("max_position_embeddings"))

    @property
    def factor(self) -> float:
        return self.number("factor", self.options.size("max_position_embeddings") / self.trained)


def _unscaled(scaling: _Scaling) -> Rotary:
    return Rotary(_floats(scaling.unscaled))


def _linear(scaling: _Scaling) -> Rotary:
    return Rotary(_floats(scaling.unscaled / positive(scaling.given["factor"])))


def _llama3(scaling: _Scaling) -> Rotary:
    """Slows the pairs that made few turns in the trained context, and keeps the fast ones."""
    given, unscaled = scaling.given, scaling.unscaled
    slowed = unscaled / positive(given["factor"])
    low, high = (positive(given[f"{end}_freq_factor"]) for end in ("low", "high"))
    if high <= low:
        given["high_freq_factor"].expect(f"more than {low}")
    turns = scaling.trained * unscaled / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return Rotary(_floats((1 - kept) * slowed + kept * unscaled))


def _yarn_gain(scaling: _Scaling) -> float:
    growth = 0.1 * math.log(max(scaling.factor, 1))
    weights = [scaling.given.get(name) for name in ("mscale", "mscale_all_dim")]
    above, below = map(positive, weights) if all(x.value for x in weights) else (1, 0)
    return scaling.number("attention_factor", (1 + above * growth) / (1 + below * growth))


def _yarn(scaling: _Scaling) -> Rotary:
    """Like `_llama3`, but the blend is linear in the pair's number, and attention is sharpened."""
    given, unscaled, pairs = scaling.given, scaling.unscaled, len(scaling.unscaled)
    if scaling.base <= 1:
        given.fail("YaRN needs a rope_theta of more than 1")

    def pair_that_turns(name: str, default: float) -> float:
        turns = positive(given[name]) if given.get(name).value else default
        logarithm = math.log(scaling.trained) - math.log(2 * math.pi * turns)
        return pairs * logarithm / math.log(scaling.base)

    low, high = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if "truncate" not in given.value or given.get("truncate", False).flag():
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    frequencies = unscaled / scaling.factor * slowed + unscaled * (1 - slowed)
    reach = int(min(scaling.factor * scaling.trained, LARGEST_CONFIG_SIZE))
    return Rotary(_floats(frequencies), _yarn_gain(scaling), reach)


def _longrope(scaling: _Scaling) -> Rotary:
    """Slows each pair by its own factor. Short and long sequences have different factors."""
    given, unscaled, trained = scaling.given, scaling.unscaled, scaling.trained

    def slowed(factors: Field) -> tuple[float, ...]:
        if len(factors.elements()) != len(unscaled):
            factors.expect(f"a factor for each of the {len(unscaled)} rotated pairs")
        return _floats(unscaled / np.array([*map(positive, factors.elements())]))

    if trained < 2:
        given.fail(f"LongRoPE needs an {_TRAINED} of 2 or more")
    gain = math.sqrt(1 + math.log(max(scaling.factor, 1)) / math.log(trained))
    gain = scaling.number("attention_factor", gain)
    short, long = slowed(given["short_factor"]), slowed(given["long_factor"])
    if short == long:
        return Rotary(short, gain)
    return Rotary(short, gain, switch=int(trained), long_frequencies=long)


Scalings = Mapping[str, Callable[[_Scaling], Rotary]]
SCALINGS: Scalings = {
    "default": _unscaled,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rope_parameters(options: Options) -> Field:
    """Returns the parameters, by transformers 4's name for them or else by transformers 5's."""
    older = options.own.get("rope_scaling")
    return older if older.value else options.get("rope_parameters")


def read_rotary(
    options: Options,
    head_width: int,
    *,
    given: Field | None = None,
    base: str = "rope_theta",
    may_be_partial: bool = False,
    scalings: Scalings = SCALINGS,
) -> Rotary:
    """Reads the parameters `given`, which default to the model's only ones.

    `base` names the top-level option that stands in if they have no `rope_theta`.
    """
    parameters = given or rope_parameters(options)
    if parameters.value is None:
        parameters = replace(parameters, value={})
    for member in parameters.members().values():
        if isinstance(member.value, dict):  # one set of parameters for each type of layer
            refuse(member)

    def option(name: str, outer: str, default: Any) -> Field:
        inner = parameters.get(name)
        return options.field(outer, default) if inner.value is None else inner

    share = option("partial_rotary_factor", "partial_rotary_factor", 1)
    if positive(share) != 1 and not may_be_partial:
        refuse(share)
    size = int(head_width * positive(share))
    if size % 2 or not 0 < size <= head_width:
        share.fail(f"it would rotate {size} of a head's {head_width} features, not pairs of them")
    theta = positive(option("rope_theta", base, None))
    spelling = "type" if parameters.get("rope_type").value is None else "rope_type"
    scale = scalings[one_of(parameters.get(spelling, "default"), scalings)]
    powers = np.arange(0, size, 2, dtype=np.float32) / size
    with np.errstate(all="ignore"):
        unscaled = 1 / (theta ** powers.astype(float)).astype(np.float32)
        rotary = scale(_Scaling(options, parameters, theta, unscaled))
    if not np.isfinite(rotary.frequencies + rotary.long_frequencies).all():
        parameters.fail("the rotary frequencies are too large for float32")
    return rotary
