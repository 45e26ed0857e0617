"""Running totals."""

from __future__ import annotations

from functools import partial

from kernweave.frontends.onnx.site import Converter, Site, in_float32
from kernweave.ir.graph import Node
from kernweave.ir.ops.scan import LOG_SUM_EXP
from kernweave.lowerings.scans import scan
from kernweave.support.errors import check


def _running(kind: str, s: Site) -> Node:
    axis = s.constant(1)
    check(axis.size == 1, f"the axis must be one number, not {s[1]}")
    return scan(s.b, kind, s[0], int(axis.item()), s.attr("exclusive", 0), s.attr("reverse", 0))


CONVERTERS: dict[str, Converter] = {
    "CumSum": in_float32(partial(_running, "sum")),
    "CumProd": in_float32(partial(_running, "prod")),
    "LogCumSumExp": in_float32(lambda s: scan(s.b, LOG_SUM_EXP, s[0], s.attr("axis", 0))),
}
