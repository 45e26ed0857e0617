"""Turns a kernel's statements into the array of operations that the interpreter runs."""

import functools
import re
from collections import ChainMap
from dataclasses import dataclass

import numpy as np

from .instructions import TABLE
from .parser import NAME, Unsupported, literal, located, variable, width

PLACES = 15  # operands in one operation
BASE = 1024  # where the shared, local, const and param spaces start, so that null is in none
# The first registers of every thread, in the order in which machine.c fills them.
SPECIAL = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"]
SPECIAL += ["%laneid"]
SINK = len(SPECIAL)

_INSTRUCTION = re.compile(rf"(?:@(!?)({NAME})\s+)?([a-z][\w.:]*)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_ADDRESS = re.compile(r"\[\s*([^\s+\]]+)\s*(?:\+\s*(-?\w+)\s*)?\]")
_ORDERING = r"weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys"
_HINTS = r"ca|cg|cs|lu|cv|wb|wt|L1::(?:no_allocate|evict_[a-z]+)|L2::(?:64|128|256)B"
_SPELLINGS = [
    (
        r"^(?:membar\.(?:cta|gl|sys)|fence(?:\.(?:sc|acq_rel|acquire|release))?\.(?:cta|gpu|sys))$",
        "fence",
    ),
    (r"^(bra|ret|brx\.idx)\.uni$", r"\1"),
    (r"^(bar|barrier)\.cta\.", r"\1."),
    (r"\.shared::cta\b", ".shared"),
    (r"^ldu\.", "ld."),
    (r"^(cp\.async\..*)\.L2::(?:64|128|256)B$", r"\1"),
]
_NO_RESULT = ("bra", "bar", "cp.async")
_ROUNDED = {"add", "sub", "mul", "fma", "mad", "div", "rcp", "sqrt", "cvt"}
_FLUSHED = _ROUNDED | {"abs", "neg", "min", "max", "rsqrt", "ex2", "lg2", "sin", "cos", "setp"}


@dataclass
class Program:
    code: np.ndarray  # a row for each operation: its index in the table, then its operands
    lines: list  # the PTX line of each row
    constants: np.ndarray  # operand -k is the k-th from the end
    registers: int
    sizes: dict  # space -> bytes


def align(offset, alignment):
    return -(-offset // alignment) * alignment


def lay_out(variables):
    """Places variables one after another; returns their offsets by name, and the bytes in all."""
    offsets, end = {}, 0
    for item in sorted(variables, key=lambda item: not item.size):
        offsets[item.name] = align(end, item.align)
        end = offsets[item.name] + item.size if item.size else end
    dynamic = [item for item in variables if not item.size]
    end = align(end, max((item.align for item in dynamic), default=1))
    return offsets | {item.name: end for item in dynamic}, end


@functools.cache
def _canonical(opcode):
    """An opcode's spelling in the table, and the modifiers that the decoder applies around it."""
    for pattern, replacement in _SPELLINGS:
        opcode = re.sub(pattern, replacement, opcode)
    family = opcode.partition(".")[0]
    if family in ("ld", "st", "atom", "red"):
        opcode = re.sub(rf"\.(?:{_ORDERING}|{_HINTS})(?=\.)", "", opcode)
        return re.sub(r"^(atom|red)(\.\w+)(\.global|\.shared)\.", r"\1\3\2.", opcode), ()
    if family not in _FLUSHED or not re.search(r"\.b?f\d", opcode):
        return opcode, ()
    wanted = {"ftz"} | ({"rz", "rm", "rp"} if family in _ROUNDED else set())
    to_integer = re.search(r"\.[su]\d+\.\w+$", opcode)
    if family in _ROUNDED and not to_integer:
        wanted.add("sat")
    words = opcode.split(".")
    kept = ["rn" if word in wanted and word[0] == "r" else word for word in words]
    return ".".join(word for word in kept if word not in wanted), tuple(wanted.intersection(words))


class Decoder:
    def __init__(self, entry, variables, addresses):
        """`addresses` places the module's global and const variables."""
        self.entry, self.addresses = entry, addresses
        self.variables = {item.name: item for item in [*variables, *entry.parameters]}
        self.scope = ChainMap()  # a register, or the prefix of numbered ones -> (type, count, key)
        self.slots = {name: k for k, name in enumerate([*SPECIAL, "_"])}
        self.known = {}  # the operands resolved since the scope last changed
        self.constants, self.labels, self.tables = {}, {}, {}
        self.rows, self.lines = [], []
        self.line = 0

    def decode(self):
        for line, text in self.entry.statements:
            self.line = line
            try:
                self.statement(text)
            except Unsupported as error:
                raise located(error, self.line, text) from None
        self.emit("ret")
        code = np.zeros((len(self.rows), 1 + PLACES), np.int32)
        for k, row in enumerate(self.rows):
            if isinstance(row[-1], str):
                if row[-1] not in self.labels:
                    raise located("unknown label", self.lines[k], row[-1])
                row[-1] = self.labels[row[-1]]
            code[k, : len(row)] = row
        addresses, sizes = dict(self.addresses), {}
        for space in ("shared", "local", "param"):
            members = [item for item in self.variables.values() if item.space == space]
            used = [item for item in members if space == "param" or item.name in self.constants]
            offsets, sizes[space] = lay_out(used)
            addresses |= {name: BASE + offset for name, offset in offsets.items()}
        constants = [addresses[c] if isinstance(c, str) else c for c in reversed(self.constants)]
        return Program(code, self.lines, np.array(constants, np.uint64), len(self.slots), sizes)

    def statement(self, text):
        if text in ("{", "}"):
            self.scope = self.scope.new_child() if text == "{" else self.scope.parents
            self.known = {}
        elif text.endswith(":"):
            if text[:-1] in self.labels:
                raise Unsupported("label defined twice")
            self.labels[text[:-1]] = len(self.rows)
        elif text.startswith(".reg"):
            self.declare(text)
        elif text.startswith(".branchtargets") and self.labels:
            self.tables[next(reversed(self.labels))] = re.findall(NAME, text)[1:]
        elif text.startswith("."):
            item = variable(text)
            if item.space not in ("shared", "local") or item.name in self.variables:
                raise Unsupported("unknown directive")
            self.variables[item.name] = item
        elif match := _INSTRUCTION.fullmatch(text):
            negated, guard, opcode, rest = match.groups()
            self.guarded(
                guard, negated, *_canonical(opcode), [*map(str.strip, _OPERAND.findall(rest))]
            )
        else:
            raise Unsupported("unknown instruction")

    def declare(self, text):
        match = re.fullmatch(r"\.reg\s*\.(pred|f16x2|[busf](?:8|16|32|64))\s+(.*)", text, re.DOTALL)
        names = (
            [re.fullmatch(rf"\s*({NAME})(?:<(\d+)>)?\s*", n) for n in match[2].split(",")]
            if match
            else [None]
        )
        if not all(names):
            raise Unsupported("unknown directive")
        for name, count in (name.groups() for name in names):
            self.scope[name + "<" * bool(count)] = (
                match[1],
                int(count or 0),
                (self.line, len(self.rows), len(self.scope.maps)),
            )
        self.known = {}

    # Operands

    def slot(self, key):
        return self.slots.setdefault(key, len(self.slots))

    def constant(self, value):
        return self.constants.setdefault(value, -1 - len(self.constants))

    def register(self, name):
        """The type and slot of a declared register, or None."""
        prefix = name.rstrip("0123456789")
        for scope in self.scope.maps:
            if name in scope:
                return scope[name][0], self.slot((name, scope[name][2]))
            kind, count, key = scope.get(prefix + "<", (None, 0, None))
            if prefix != name and int(name[len(prefix) :]) < count:
                return kind, self.slot((name, key))
        return None

    def scalar(self, text, kind):
        if (text, kind) in self.known:
            return self.known[text, kind]
        if text[0] == "!" and kind == "pred":
            temporary = f"#not{text}"
            self.emit("not.pred", temporary, text[1:])
            return self.slot(temporary)
        if text[0] == "#" or text in self.slots:
            slot = self.slot(text)
        elif found := self.register(text):
            declared, slot = found
            if width(declared) < width(kind) or (declared == "pred") != (kind == "pred"):
                raise Unsupported(f"{text} is .{declared}, not .{kind}")
        else:
            slot = self.constant(text if text in self.variables else literal(text, kind))
        self.known[text, kind] = slot
        return slot

    def operand(self, text, kind):
        if kind == "label":
            return [text]
        if kind == "[]":
            if not (match := _ADDRESS.fullmatch(text)):
                raise Unsupported(f"{text} is not an address")
            base = self.scalar(match[1], "u32" if self.register(match[1]) else "u64")
            return [base, self.constant(literal(match[2] or "0", "u64"))]
        kind, _, count = kind.partition("*")
        parts = [part.strip() for part in text.strip("{}").split(",")]
        if len(parts) != int(count or 1) or not all(parts):
            raise Unsupported(f"{text} should have {count or 1} elements")
        return [self.scalar(part, kind) for part in parts]

    # Instructions

    def emit(self, opcode, *operands):
        if opcode not in TABLE:
            raise Unsupported("unknown instruction")
        index, kinds = TABLE[opcode]
        if len(operands) != len(kinds):
            raise Unsupported(f"expected {len(kinds)} operands")
        row = [index]
        for text, kind in zip(operands, kinds, strict=True):
            row += self.operand(text, kind)
        if kinds and kinds[0] != "[]" and not opcode.startswith(_NO_RESULT) and row[1] < SINK:
            raise Unsupported(f"cannot write to {operands[0]}")
        self.rows.append(row)
        self.lines.append(self.line)

    def guarded(self, guard, negated, opcode, modifiers, operands):
        if not guard:
            self.instruction(opcode, modifiers, operands)
        elif opcode == "bra":
            self.emit("bra.unless" if negated else "bra.if", guard, *operands)
        else:
            after = f"#after{len(self.rows)}"
            self.emit("bra.if" if negated else "bra.unless", guard, after)
            self.instruction(opcode, modifiers, operands)
            self.labels[after] = len(self.rows)

    def instruction(self, opcode, modifiers, operands):
        """Emits one instruction, as several operations where the table has only its parts."""
        family, _, rest = opcode.partition(".")
        if family in ("setp", "set") and len(operands) >= 3:
            self.compare(opcode, modifiers, operands)
        elif modifiers:
            self.modified(opcode, modifiers, operands)
        elif family == "mov" and (vectors := [text for text in operands if "," in text]):
            name = "unpack" if "," in operands[0] else "pack"
            self.emit(f"{name}{vectors[0].count(',') + 1}.{rest}", *operands)
        elif family == "red":
            self.emit(f"atom.{rest}", "_", *operands)
        elif family == "shfl" and operands:
            self.emit(opcode, *[*map(str.strip, operands[0].split("|")), "_"][:2], *operands[1:])
        elif opcode.startswith("cp.async.c") and len(operands) in (3, 4):
            target, source, size, read = [*operands, operands[2]][:4]
            if (self.register(read) or ("",))[0] == "pred":
                self.emit("selp.u32", "#size", "0", size, read)
                read = "#size"
            self.emit(f"{opcode}/{literal(size, 'u32')}", target, source, read)
        elif opcode == "brx.idx" and len(operands) == 2 and operands[1] in self.tables:
            for k, label in enumerate(self.tables[operands[1]]):
                self.emit("setp.eq.u32", "#p", operands[0], str(k))
                self.emit("bra.if", "#p", label)
            self.emit("trap")
        else:
            self.emit(opcode, *operands)

    def modified(self, opcode, modifiers, operands):
        """Wraps a floating-point operation in the steps that its modifiers stand for."""
        if opcode not in TABLE or len(TABLE[opcode][1]) != len(operands):
            raise Unsupported("unknown instruction")
        kinds, operands = TABLE[opcode][1], list(operands)
        flushed = [
            "ftz" in modifiers and (kind == "f32" if opcode.startswith("cvt") else "f" in kind)
            for kind in kinds
        ]
        for k in range(1, len(kinds)):
            if flushed[k]:
                self.emit(f"!flush.{kinds[k]}", f"#flushed{k}", operands[k])
                operands[k] = f"#flushed{k}"
        rounding = [word for word in modifiers if word[0] == "r"]
        if rounding:
            self.emit(f"!round.{rounding[0]}")
        self.emit(opcode, *operands)
        if rounding:
            self.emit("!round.rn")
        if flushed[0]:
            self.emit(f"!flush.{kinds[0]}", operands[0], operands[0])
        if "sat" in modifiers:
            self.emit(f"!saturate.{kinds[0]}", operands[0], operands[0])

    def compare(self, opcode, modifiers, operands):
        match = re.fullmatch(
            r"(setp?)\.(\w+)(?:\.(and|or|xor))?(?:\.(u32|s32|f32))??\.(\w+)", opcode
        )
        if (
            not match
            or (match[1] == "set") != bool(match[4])
            or len(operands) != 3 + bool(match[3])
        ):
            raise Unsupported("unknown instruction")
        _, test, logic, result, kind = match.groups()
        targets = [text.strip() for text in operands[0].split("|")]
        packed = kind.endswith("x2")
        opcode = f"setp.{test}.{kind.removesuffix('x2')}"
        if len(targets) > 2 or (packed and len(targets) != 2):
            raise Unsupported("unknown instruction")
        if len(targets) == 1 and not logic and not result:
            self.modified(opcode, modifiers, operands)
            return
        if packed:
            self.emit("unpack2.b32", "{#a0, #a1}", operands[1])
            self.emit("unpack2.b32", "{#b0, #b1}", operands[2])
            for k in range(2):
                self.modified(opcode, modifiers, [f"#p{k}", f"#a{k}", f"#b{k}"])
        else:
            self.modified(opcode, modifiers, ["#p0", *operands[1:3]])
            self.emit("not.pred", "#p1", "#p0")
        for k in range(len(targets) if logic else 0):
            self.emit(f"{logic}.pred", f"#p{k}", f"#p{k}", operands[3])
        for k, target in enumerate(targets):
            if result:
                self.emit("selp.b32", target, "0x3f800000" if result == "f32" else "-1", "0", "#p0")
            else:
                self.emit("mov.pred", target, f"#p{k}")
