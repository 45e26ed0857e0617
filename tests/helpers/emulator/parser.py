"""Splits PTX text into variables, kernels and their statements."""

import math
import re
import struct
from dataclasses import dataclass, field

NAME = r"[A-Za-z_$%][\w$]*"
_TOKEN = re.compile(
    rf"""\s*(?:
      (?P<ignored>\.(?:version|target|address_size\ 64|file|loc)\b[^\n]*|\.pragma\s+"[^"]*"\s*;)
    | (?P<entry>(?:\.(?:visible|weak)\s+)?\.entry\s+(?P<name>{NAME})\s*
        (?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{{]*))
    | (?P<statement>[{{}}]|{NAME}:|[^;]+;)
    | (?P<rest>\S.*))""",
    re.VERBOSE,
)
_VARIABLE = re.compile(
    rf"""(?:\.(?:visible|weak|(?P<extern>extern))\s+)?\.(?P<space>global|const|shared|local|param)\s+
    (?:\.align\s+(?P<align>\d+)\s+)?\.(?P<type>[busf](?:8|16|32|64))\s+
    (?:\.ptr\s*(?:\.(?:global|const|shared|local)\s*)?(?:\.align\s+\d+\s+)?)?
    (?P<name>{NAME})\s*(?P<shape>(?:\[\d*\])*)\s*(?:=(?P<values>.*))?""",
    re.VERBOSE | re.DOTALL,
)
_DIRECTIVE = re.compile(r"\.(reqntid|maxntid|minnctapersm|maxnreg)\s+(\d+(?:\s*,\s*\d+){0,2})")


class Unsupported(ValueError):
    """PTX that is malformed, or that the emulator does not know."""


@dataclass
class Variable:
    name: str
    space: str
    align: int
    size: int  # 0 for dynamic shared memory
    data: bytes


@dataclass
class Entry:
    name: str
    parameters: list
    required_block: tuple | None = None
    most_threads: int | None = None
    statements: list = field(default_factory=list)  # of (line number, text)

    @property
    def parameter_sizes(self):
        return [parameter.size for parameter in self.parameters]


def width(kind):
    """The bits in a value of a PTX type."""
    if kind == "pred":
        return 1
    bits, _, lanes = kind.lstrip("bfsu").partition("x")
    return int(bits) * int(lanes or 1)


def literal(text, kind):
    """The bits of a constant, as an operand of the given type."""
    floating = {"f32": "<f", "f64": "<d"}.get(kind)
    if match := re.fullmatch(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})", text):
        data = bytes.fromhex(match[1] or match[2])
        if 8 * len(data) == width(kind):
            return int.from_bytes(data, "big")
        value = struct.unpack(">f" if match[1] else ">d", data)[0]
    elif re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", text):
        value = float(text)
    elif re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0|[1-9]\d*)U?", text) and "f" not in kind:
        value = int(text.rstrip("U"), 0)
        return int(value != 0) if kind == "pred" else value % (1 << width(kind))
    else:
        floating = None
    if not floating:
        raise Unsupported(f"{text!r} is not an operand of type .{kind}")
    return int.from_bytes(struct.pack(floating, value), "little")


def variable(text):
    match = _VARIABLE.fullmatch(text.strip())
    if not match or (match["extern"] and match["space"] != "shared"):
        raise Unsupported("unknown directive")
    item = width(match["type"]) // 8
    values = re.findall(r"[^\s,{}]+", match["values"] or "")
    data = b"".join(literal(value, match["type"]).to_bytes(item, "little") for value in values)
    extents = re.findall(r"\[(\d*)\]", match["shape"])
    size = item * math.prod(int(extent or len(values)) for extent in extents)
    if len(data) > size or not (size or match["extern"]):
        raise Unsupported(f"{len(values)} initial values for {size} bytes")
    return Variable(match["name"], match["space"], int(match["align"] or item), size, data)


def _entry(match):
    parameters = [variable(text) for text in (match["parameters"] or "").split(",") if text.strip()]
    entry = Entry(match["name"], parameters)
    if rest := _DIRECTIVE.sub("", match["directives"]).strip():
        raise Unsupported(f"unknown directive {rest}")
    for name, numbers in _DIRECTIVE.findall(match["directives"]):
        sizes = (*map(int, numbers.split(",")), 1, 1)[:3]
        if name == "reqntid":
            entry.required_block = sizes
        elif name == "maxntid":
            entry.most_threads = math.prod(sizes)
    return entry


def located(error, line, text):
    return Unsupported(f"PTX line {line}: {error}: {' '.join(text.split())[:200]}")


def parse(text):
    """Returns the module's variables and its kernels."""
    text = re.sub(r"//[^\n]*|/\*.*?\*/", lambda m: "\n" * m[0].count("\n"), text, flags=re.DOTALL)
    text = text.rstrip()
    variables, entries = [], []
    line, position, depth = 1, 0, 0
    for match in _TOKEN.finditer(text):
        kind = match.lastgroup
        line += text.count("\n", position, match.start(kind))
        position = match.start(kind)
        statement = match[kind].rstrip("; \t\n")
        try:
            if kind == "ignored":
                continue
            if kind == "entry" and not depth:
                entries.append(_entry(match))
            elif kind != "statement":
                raise Unsupported("unknown directive")
            elif depth or (statement == "{" and entries and not entries[-1].statements):
                depth += (statement == "{") - (statement == "}")
                entries[-1].statements.append((line, statement))
            else:
                variables.append(variable(statement))
        except Unsupported as error:
            raise located(error, line, statement) from None
    if depth or not all(entry.statements for entry in entries):
        raise Unsupported(f"kernel {entries[-1].name} has no complete body")
    return variables, entries
