"""The attrs that can change an op's result, apart from those that its converter reads by name.

MindSpore copies every attr of a graph's node into the description, and most of them are its own
bookkeeping. So the format allows any name, and a reader ignores those that it does not know.
"""

from __future__ import annotations

import json

from kernweave.frontends.akg.description import Op
from kernweave.support.errors import UnsupportedError, check
from kernweave.support.json_fields import Field

# Ascend's operators have their own names for some of MindSpore's attrs.
_OTHER_NAMES = {
    "transpose_a": ("transpose_x1", "adj_x1", "trans_a"),
    "transpose_b": ("transpose_x2", "adj_x2", "trans_b"),
    "stride": ("strides",),
    "dilation": ("dilations",),
    "pad_list": ("pads",),
    "axis": ("axes",),
}

# The attrs that no converter implements, each with the values at which it has no effect.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("scale", "power", "alpha"), (1,)),
    **dict.fromkeys(("shift", "offset_x", "truncate", "pack_a"), (0,)),
    **dict.fromkeys(("activation", "activation_type"), (0, "", "NO_ACTIVATION")),
    "base": (-1,),  # stands for e
    "round_mode": ("",),
}
_PADDING: dict[str, tuple[object, ...]] = {"mode": ("constant", "CONSTANT")}
_NEUTRAL_BY_OP: dict[str, dict[str, tuple[object, ...]]] = {
    "Conv2D": {"mode": (1,)},  # the others flip the filter, or are other operators
    "PadAkg": _PADDING | {"pad_mode": _PADDING["mode"]},
}


def given(op: Op, name: str) -> Field | None:
    """Returns an attr under any of its names, or None. The names that are present must agree."""
    names = [x for x in (name, *_OTHER_NAMES.get(name, ())) if x in op.attrs]
    names = [x for x in names if op.attrs[x].value is not None]
    for other in names[1:]:
        is_same = op.attrs[other].value == op.attrs[names[0]].value
        check(is_same, f"the attrs {names[0]!r} and {other!r} disagree")
    return op.attrs[names[0]] if names else None


def refuse_unsupported(op: Op) -> None:
    """Refuses an op whose result would be changed by an attr that no converter implements."""
    for name, neutral in (_NEUTRAL | _NEUTRAL_BY_OP.get(op.name, {})).items():
        if (attr := given(op, name)) is not None and attr.value not in neutral:
            raise UnsupportedError(f"the attr {name} = {json.dumps(attr.value)[:40]}")
