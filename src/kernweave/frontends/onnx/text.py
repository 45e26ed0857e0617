"""The operators that look inside strings or decode images, for which Python runs a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from kernweave.contract import images, patterns
from kernweave.contract.strings import text_of
from kernweave.contract.symbolic import Dim
from kernweave.frontends.onnx import casts
from kernweave.frontends.onnx.fields import integer, need_strings, raw_strings
from kernweave.frontends.onnx.reader import dtype_of
from kernweave.frontends.onnx.site import Converter, Site
from kernweave.ir.dtypes import INT32, UINT8
from kernweave.ir.graph import BOOL, FLOAT64, INT64, DType, Node
from kernweave.support.errors import check

_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
_LONGEST_TOKEN = 1 << 16


def _step(
    s: Site,
    name: str,
    operands: Sequence[Node],
    *results: tuple[DType, Sequence[Dim | None]],
    **settings: Any,
) -> list[Node]:
    """Adds one of the steps of `contract/text_steps.py`. A size of None is measured."""
    step = s.b.emit("text", *operands, graphs=(), step=name, settings=tuple(settings.items()))
    s.file.codes.has_steps = True
    return [
        s.b.arriving("result", step, number=number, dtype=dtype, shape=shape)
        for number, (dtype, shape) in enumerate(results)
    ]


def _normalizer(s: Site) -> list[Node]:
    x, case = need_strings(s, 0), s.attr("case_change_action", "NONE")
    check(case in ("LOWER", "UPPER", "NONE"), f"{case!r} is not a change of case")
    check(x.rank in (1, 2), f"it takes a vector or one row, not {x}")
    s.b.require(x.size, "==", x.shape[-1], "it takes a vector or one row")
    s.attr("locale", "")  # Unicode's own rules of case are used for every locale.
    stopwords = tuple(map(text_of, raw_strings(s, "stopwords")))
    how = {"case": case, "stopwords": stopwords, "heeds_case": bool(s.attr("is_case_sensitive", 0))}
    shape = (*x.shape[:-1], None) if stopwords else x.shape
    return _step(s, "normalise", [x], (INT64, shape), **how)


def _concat(s: Site) -> list[Node]:
    parts = [need_strings(s, n) for n in (0, 1)]
    shape = s.b.joint_shape(*(x.shape for x in parts))
    return _step(s, "join", [s.b.broadcast(x, shape) for x in parts], (INT64, shape))


def _split(s: Site) -> list[Node]:
    x, how = (
        need_strings(s, 0),
        {"delimiter": s.attr("delimiter", ""), "most": s.attr("maxsplit", -1)},
    )
    return _step(s, "split", [x], (INT64, (*x.shape, None)), (INT64, x.shape), **how)


def _full_match(s: Site) -> list[Node]:
    patterns.compiled(pattern := s.attr("pattern", ""))
    return _step(s, "full_match", [need_strings(s, 0)], (BOOL, s[0].shape), pattern=pattern)


def _tokenizer(s: Site) -> list[Node]:
    x, pattern = need_strings(s, 0), s.attr("tokenexp", "")
    separators, shortest = (
        tuple(map(text_of, raw_strings(s, "separators"))),
        integer(s, "mincharnum", 1),
    )
    check(bool(separators or pattern), "it needs either separators or tokenexp")
    check(0 < shortest <= _LONGEST_TOKEN, f"mincharnum cannot be {shortest}")
    for expression in separators or [pattern]:
        if expression not in ("", "."):
            patterns.compiled(expression)
    how = {"pattern": "" if separators else pattern, "separators": separators, "shortest": shortest}
    how |= {"mark": bool(integer(s, "mark", 0)), "pad": s.attr("pad_value", "")}
    return _step(s, "tokenise", [x], (INT64, (*x.shape, None)), **how)


def _murmur_hash(s: Site) -> Node:
    how = {"seed": integer(s, "seed", 0), "of_strings": s.are_strings[0]}
    check(s[0].dtype.itemsize in (4, 8), f"it cannot hash {s[0].dtype}")
    (hashes,) = _step(s, "hash", [s[0]], (_UINT32, s[0].shape), **how)
    return hashes if integer(s, "positive", 1) else s.b.bitcast(hashes, INT32)


def _image_decoder(s: Site) -> list[Node]:
    form = s.attr("pixel_format", "RGB")
    check(form in images.CHANNELS, f"{form!r} is not a pixel format")
    check(s[0].dtype == UINT8 and s[0].rank == 1, f"an image file is a vector of bytes, not {s[0]}")
    images.check_decoder()
    pixels = UINT8, (None, None, images.CHANNELS[form])
    return _step(s, "decode_image", [s[0]], pixels, pixel_format=form)


def formatted(s: Site, x: Node, float_form: str = ".8g") -> Node:
    """Returns the codes of numbers that are written out."""
    plain = s.b.cast(
        x, FLOAT64 if "float" in x.dtype.name else x.dtype if x.dtype == _UINT64 else INT64
    )
    return _step(s, "format", [plain], (INT64, x.shape), float_form=float_form)[0]


def parsed(s: Site, x: Node, dtype: DType) -> Node:
    """Returns the numbers that strings spell, in the widest type of the same kind as `dtype`."""
    wide = FLOAT64 if "float" in dtype.name else dtype if dtype == _UINT64 else INT64
    return _step(s, "parse", [x], (wide, x.shape), dtype=wide.name)[0]


def _cast(s: Site) -> Node | Sequence[Node]:
    if s.gives_strings:
        for name in ("to", "saturate", "round_mode"):
            s.attr(name, None)
        return s[0] if s.are_strings[0] else formatted(s, s[0])
    s.inputs[0] = parsed(s, s[0], s[1].dtype if s.optional(1) else dtype_of(s.attr("to")))
    return casts.CONVERTERS["Cast"](s)


def _constant(s: Site) -> Node:
    if (single := s.raw("value_string", onnx.AttributeProto.STRING)) is not None:
        return s.b.constant(s.file.codes.of([single.s])[0])
    if (tensor := s.attr("value", None)) is not None:
        return s.file.constant(s.b, tensor)
    return s.b.constant(s.file.codes.of(raw_strings(s, "value_strings")))


CONVERTERS: dict[str, Converter] = {
    "ImageDecoder": _image_decoder,
    "RegexFullMatch": _full_match,
    "StringConcat": _concat,
    "StringNormalizer": _normalizer,
    "StringSplit": _split,
    "com.microsoft.MurmurHash3": _murmur_hash,
    "com.microsoft.Tokenizer": _tokenizer,
}
# These replace an operator's usual converter where it takes or gives strings.
FOR_STRINGS: dict[str, Converter] = {"Cast": _cast, "CastLike": _cast, "Constant": _constant}
