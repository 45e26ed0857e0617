"""The instruction set: for each opcode, its operands' types and its meaning in C.

Each `$name` in a row ranges over the words of the keyword argument of that name. `$t_bits` is a
type's width and `$t_wide` the type twice as wide. Where the argument is a dictionary, `$name` is a
key and `$name_c` its value. The decoder applies .ftz, .sat and directed rounding to floats, and
drops cache hints, so rows are written without those.
"""

import itertools
import re
from string import Template

from .parser import width

TABLE = {}  # opcode -> (index into BODIES, operand types)
BODIES = {}  # C statement -> its index


def _rows(texts, ranges):
    words = [r.split() if isinstance(r, str) else r for r in ranges.values()]
    for choice in itertools.product(*words):
        names = {}
        for name, word in zip(ranges, choice, strict=True):
            names[name] = word
            if isinstance(ranges[name], dict):
                names[f"{name}_c"] = ranges[name][word]
            if re.fullmatch(r"(bf|[bfsu])\d+(x2)?", word):
                names[f"{name}_bits"] = width(word)
                names[f"{name}_wide"] = f"{word[0]}{2 * width(word)}"
        yield [Template(text).substitute(names) for text in texts]


def statement(opcode, operands, body, **ranges):
    """An instruction given as C, in which R(k) is the k-th register it names and X(k) its number.

    An operand `type*n` is a vector in braces, and `[]` an address, which fills two places.
    """
    for name, kinds, text in _rows((opcode, operands, body), ranges):
        TABLE[name] = (BODIES.setdefault(text, len(BODIES)), kinds.split())


def value(opcode, operands, expression, **ranges):
    """An instruction that computes its first operand from the others, named a, b, c and d."""
    for name, kinds, text in _rows((opcode, operands, expression), ranges):
        result, *sources = (re.sub(r"^b(?=\d)", "u", kind) for kind in kinds.split())
        body = "u64 out = 0; "
        for shift in (0, 16) if result.endswith("x2") else (0,):
            body += "{ "
            for k, kind in enumerate(source.removesuffix("x2") for source in sources):
                body += f"{kind} {'abcd'[k]} = get_{kind}(R({k + 1}) >> {shift}); "
            put = f"put_{result.removesuffix('x2')}({text})"
            body += (
                f"out |= (u64)(u16){put} << {shift}; }} " if "x2" in result else f"out = {put}; }} "
            )
        statement(name, kinds, body + "R(0) = out;")


SIGNED, UNSIGNED, BITS = "s16 s32 s64", "u16 u32 u64", "b16 b32 b64"
INTEGERS = f"{SIGNED} {UNSIGNED}"
HALVES, PAIRS, FLOATS = "f16 bf16", "f16x2 bf16x2", "f32 f64"
REALS = f"{HALVES} {PAIRS} {FLOATS}"
UNARY, BINARY, TERNARY = "$t $t", "$t $t $t", "$t $t $t $t"

# Moves
statement("mov.$t", UNARY, "R(0) = R(1);", t=f"pred {BITS} {INTEGERS} {FLOATS}")
statement(
    "selp.$t", "$t $t $t pred", "R(0) = R(3) & 1 ? R(1) : R(2);", t=f"{BITS} {INTEGERS} {FLOATS}"
)
for whole, part, n in (
    ("b16", 8, 2),
    ("b32", 8, 4),
    ("b32", 16, 2),
    ("b64", 16, 4),
    ("b64", 32, 2),
):
    pack = " | ".join(f"(u64)(u{part})R({k + 1}) << {k * part}" for k in range(n))
    unpack = "".join(f"R({k}) = (u{part})(all >> {k * part}); " for k in range(n))
    statement(f"pack{n}.{whole}", f"{whole} b{part}*{n}", f"R(0) = {pack};")
    statement(f"unpack{n}.{whole}", f"b{part}*{n} {whole}", f"u64 all = R({n}); {unpack}")

# Integers. Signed overflow wraps: the interpreter is built with -fwrapv.
value("$op.$t", BINARY, "a $op_c b", op={"add": "+", "sub": "-"}, t=f"{INTEGERS} s16x2 u16x2")
value("$op.sat.s32", "s32 s32 s32", "clamp_s32((s64)a $op_c b)", op={"add": "+", "sub": "-"})
value("mul.lo.$t", BINARY, "a * b", t=INTEGERS)
value("mad.lo.$t", TERNARY, "a * b + c", t=INTEGERS)
value("mul.hi.$t", BINARY, "($t_wide)a * b >> $t_bits", t=INTEGERS)
value("mad.hi.$t", TERNARY, "(($t_wide)a * b >> $t_bits) + c", t=INTEGERS)
value("mul.wide.$t", "$t_wide $t $t", "($t_wide)a * b", t="s16 s32 u16 u32")
value("mad.wide.$t", "$t_wide $t $t $t_wide", "($t_wide)a * b + c", t="s16 s32 u16 u32")
value("div.$t", BINARY, "!b ? ($t)GARBAGE : b < 0 && b == ($t)-1 ? -a : a / b", t=INTEGERS)
value("rem.$t", BINARY, "!b ? ($t)GARBAGE : b < 0 && b == ($t)-1 ? 0 : a % b", t=INTEGERS)
value(
    "$op.$t", BINARY, "a $op_c b ? a : b", op={"min": "<", "max": ">"}, t=f"{INTEGERS} s16x2 u16x2"
)
value(
    "$op.relu.$t", BINARY, "MAX(a $op_c b ? a : b, 0)", op={"min": "<", "max": ">"}, t="s32 s16x2"
)
value("abs.$t", UNARY, "a < 0 ? -a : a", t=SIGNED)
value("neg.$t", UNARY, "-a", t=SIGNED)
CARRIES = {
    "add.cc": "+ b",
    "addc.cc": "+ b + t->carry",
    "sub.cc": "- b",
    "subc.cc": "- b - t->carry",
}
for kind, bits in (("u32", 32), ("s32", 32), ("u64", 64), ("s64", 64)):
    value(f"$op.{kind}", f"u{bits} " * 3, f"carry(t, (u128)a $op_c, {bits})", op=CARRIES)
    value(f"$op.{kind}", f"u{bits} " * 3, "a $op_c b $op_c t->carry", op={"addc": "+", "subc": "-"})
value(
    "dp4a.$p.$q",
    "b32 $p $q b32",
    "c + dot(a, 8, ($p)-1 < 0, b, ($q)-1 < 0)",
    p="u32 s32",
    q="u32 s32",
)
value(
    "dp2a.$h.$p.$q",
    "b32 $p $q b32",
    "c + dot(a, 16, ($p)-1 < 0, b >> $h_c, ($q)-1 < 0)",
    h={"lo": 0, "hi": 16},
    p="u32 s32",
    q="u32 s32",
)

# Bits
value("$op.$t", BINARY, "a $op_c b", op={"and": "&", "or": "|", "xor": "^"}, t=f"pred {BITS}")
value("not.$t", UNARY, "~a", t=f"pred {BITS}")
value("shl.$t", "$t $t u32", "b < $t_bits ? a << b : 0", t=BITS)
value("shr.$t", "$t $t u32", "b < $t_bits ? a >> b : a < 0 ? -1 : 0", t=f"{BITS} {INTEGERS}")
AMOUNT = {"wrap": "(c & 31)", "clamp": "MIN(c, 32)"}
value("shf.l.$m.$t", TERNARY, "((u64)b << 32 | a) << $m_c >> 32", m=AMOUNT, t="b32")
value("shf.r.$m.$t", TERNARY, "((u64)b << 32 | a) >> $m_c", m=AMOUNT, t="b32")
value("bfe.$t", "$t $t u32 u32", "extract(a, b, c, $t_bits, ($t)-1 < 0)", t="u32 s32 u64 s64")
value("bfi.$t", "$t $t $t u32 u32", "insert(a, b, c, d)", t="b32 b64")
value("prmt.$t", TERNARY, "permute((u64)b << 32 | a, c)", t="b32")
value("popc.$t", "u32 $t", "__builtin_popcountll(a)", t="b32 b64")
value("clz.$t", "u32 $t", "a ? __builtin_clzll(a) - 64 + $t_bits : $t_bits", t="b32 b64")
value("brev.$t", UNARY, "reverse(a) >> (64 - $t_bits)", t="b32 b64")
value(
    "szext.$m.$t",
    "$t $t u32",
    "extract(a, 0, $m_c, 32, ($t)-1 < 0)",
    m={"wrap": "b & 31", "clamp": "MIN(b, 32)"},
    t="u32 s32",
)

# Floats. Halves are held as doubles and rounded once, on the way out.
value(
    "$op$r.$t", BINARY, "a $op_c b", op={"add": "+", "sub": "-", "mul": "*"}, r=["", ".rn"], t=REALS
)
value("$op.rn.$t", TERNARY, "$t_c(a, b, c)", op="fma mad", t={"f32": "fmaf", "f64": "fma"})
value("fma.rn.$t", TERNARY, "sum_to_odd(a * b, c)", t=f"{HALVES} {PAIRS}")
value("div.rn.$t", BINARY, "a / b", t=FLOATS)
value("div.full.$t", BINARY, "a / b", t="f32")
value("div.approx.$t", BINARY, "a * (fabsf(b) > 0x1p126f ? copysign(0, b) : 1.0 / b)", t="f32")
value("$op.$r.$t", UNARY, "$op_c(a)", op={"rcp": "1 / ", "sqrt": "sqrt"}, r="rn approx", t=FLOATS)
value("rsqrt.approx.$t", UNARY, "1 / sqrt(a)", t=FLOATS)
value("$op.approx.$t", UNARY, "$op_c(a)", op={"lg2": "log2", "sin": "sin", "cos": "cos"}, t="f32")
value(
    "$op.approx.$t",
    UNARY,
    "$op_c(a)",
    op={"ex2": "exp2", "tanh": "tanh"},
    t=f"f32 {HALVES} {PAIRS}",
)
value("$op.$t", UNARY, "$op_c(a)", op={"abs": "fabs", "neg": "-"}, t=REALS)
value("$op.$t", BINARY, "${op}imum(a, b)", op="min max", t=REALS)
value(
    "$op.NaN.$t",
    BINARY,
    "isunordered(a, b) ? NAN : ${op}imum(a, b)",
    op="min max",
    t=f"f32 {HALVES} {PAIRS}",
)
statement("copysign.$t", BINARY, "R(0) = R(2) ^ (R(1) ^ R(2)) & 1ull << $t_bits - 1;", t=FLOATS)

# Comparisons
ORDER = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
CLASSES = {
    "finite": "isfinite(a)",
    "infinite": "!!isinf(a)",
    "number": "a == a",
    "notanumber": "a != a",
    "normal": "isnormal(a) || a == 0",
    "subnormal": "fpclassify(a) == FP_SUBNORMAL",
}
COMPARE, SCALARS = "pred $t $t", f"{HALVES} {FLOATS}"
value("setp.$op.$t", COMPARE, "a $op_c b", op=ORDER, t=INTEGERS)
value("setp.$op.$t", COMPARE, "a $op_c b", op={"eq": "==", "ne": "!="}, t=BITS)
value(
    "setp.$op.$t",
    COMPARE,
    "a $op_c b",
    op={"lo": "<", "ls": "<=", "hi": ">", "hs": ">="},
    t=UNSIGNED,
)
value("setp.$op.$t", COMPARE, "!isunordered(a, b) & a $op_c b", op=ORDER, t=SCALARS)
value("setp.${op}u.$t", COMPARE, "isunordered(a, b) | a $op_c b", op=ORDER, t=SCALARS)
value("setp.$op.$t", COMPARE, "${op_c}isunordered(a, b)", op={"num": "!", "nan": ""}, t=SCALARS)
value("testp.$op.$t", "pred $t", "$op_c", op=CLASSES, t=FLOATS)

# Conversions
WHOLE = f"s8 u8 {INTEGERS}"
TO_WHOLE = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
value("cvt.$d.$t", "$d $t", "a", d=WHOLE, t=WHOLE)
value("cvt.sat.$d.$t", "$d $t", "clamp_$d(a)", d=WHOLE, t=WHOLE)
value("cvt.rn.$d.$t", "$d $t", "a", d=FLOATS, t=WHOLE)
value("cvt.rn.$d.$t", "$d $t", "integer_to_odd(a)", d=HALVES, t=WHOLE)
value("cvt$r.$d.$t", "$d $t", "a", r=["", ".rn"], d=SCALARS, t=SCALARS)
value("cvt.$r.$t.$t", UNARY, "$r_c(a)", r=TO_WHOLE, t=SCALARS)
value(
    "cvt.$r$s.$d.$t",
    "$d $t",
    "whole_$d($r_c(a), $t_bits)",
    r=TO_WHOLE,
    s=["", ".sat"],
    d=WHOLE,
    t=SCALARS,
)
value("cvt.rn.relu.$d.f32", "$d f32", "a < 0 ? 0 : a", d=HALVES)
statement(
    "cvt.rn.${d}x2.f32",
    "${d}x2 f32 f32",
    "R(0) = put_$d(get_f32(R(1))) << 16 | put_$d(get_f32(R(2)));",
    d=HALVES,
)

# Memory
SPACES = {"": "generic"} | {f".{space}": space for space in ("global", "shared", "local")}
READABLE = SPACES | {".const": "const", ".param": "param"}
LOADED = READABLE | {".global.nc": "unchanging"}
STORED = {f"{k}{n}": f"{'s' if k == 's' else 'u'}{n}" for k in "busf" for n in (8, 16, 32, 64)}
del STORED["f8"], STORED["f16"]
for vector, n in (("", 1), (".v2", 2), (".v4", 4)):
    kinds = {kind: c for kind, c in STORED.items() if n * width(kind) <= 128}
    statement(f"ld$s{vector}.$t", f"$t*{n} []", f"LOAD($s_c, $t_c, {n});", s=LOADED, t=kinds)
    statement(f"st$s{vector}.$t", f"[] $t*{n}", f"STORE($s_c, u$t_bits, {n});", s=SPACES, t=kinds)
statement(
    "cvta$s.u64",
    "u64 u64",
    "R(0) = R(1) + WINDOW_$s_c;",
    s={k: c for k, c in READABLE.items() if k},
)
statement(
    "cvta.to$s.u64",
    "u64 u64",
    "R(0) = R(1) - WINDOW_$s_c;",
    s={k: c for k, c in READABLE.items() if k},
)
ATOMIC = {"": "generic", ".global": "global", ".shared": "shared"}
for name, kinds, update in (
    ("add", "u32 s32 u64 f64", "a + b"),
    ("add", "f32", "in_shared(t, p) ? a + b : flush(flush(a) + flush(b))"),
    ("add.noftz", HALVES, "a + b"),
    ("min", "u32 s32 u64 s64", "MIN(a, b)"),
    ("max", "u32 s32 u64 s64", "MAX(a, b)"),
    ("inc", "u32", "a >= b ? 0 : a + 1"),
    ("dec", "u32", "a == 0 || a > b ? b : a - 1"),
    ("and", "b32 b64", "a & b"),
    ("or", "b32 b64", "a | b"),
    ("xor", "b32 b64", "a ^ b"),
    ("exch", "b32 b64", "b"),
    ("cas", BITS, "a == b ? R(4) : a"),
):
    held = {kind: re.sub(r"^b(?=\d)", "u", kind) for kind in kinds.split()}
    operands = "$t [] $t $t" if name == "cas" else "$t [] $t"
    statement(
        f"atom$s.{name}.$t", operands, f"UPDATE($s_c, $t_c, $t_bits, {update});", s=ATOMIC, t=held
    )
for cache, sizes in (("ca", "4 8 16"), ("cg", "16")):
    statement(
        f"cp.async.{cache}.shared.global/$n",
        "[] [] u32",
        "start_copy(HERE, ADDRESS(0), ADDRESS(2), $n, R(4));",
        n=sizes,
    )
statement("cp.async.commit_group", "", "t->groups++;")
statement("cp.async.wait_group", "u32", "land_copies(t, R(0));")
statement("cp.async.wait_all", "", "t->groups++; land_copies(t, 0);")
statement("fence", "", "")  # one thread runs at a time, so memory is sequentially consistent

# Control
statement("bra", "label", "JUMP(X(0));")
statement(
    "bra.$on", "pred label", "if ((R(0) & 1) == $on_c) JUMP(X(1));", on={"if": 1, "unless": 0}
)
statement("$op", "", "WAIT(EXITED, 0);", op="ret exit")
statement("trap", "", 'fault(HERE, "trap");')
statement("$op", "u32", "WAIT(AT_BARRIER, 1);", op="bar.sync barrier.sync.aligned")
statement("barrier.sync", "u32", "WAIT(AT_BARRIER, 0);")

# Warp-wide instructions
statement("bar.warp.sync", "b32", "GATHER(R(0), warp_barrier, 0);")
statement(
    "shfl.sync.$m.b32",
    "b32 pred b32 b32 b32 b32",
    "GATHER(R(5), shuffle, $m_c);",
    m={"up": "UP", "down": "DOWN", "bfly": "BUTTERFLY", "idx": "INDEX"},
)
statement(
    "vote.sync.$m.pred",
    "pred pred b32",
    "GATHER(R(2), vote, $m_c);",
    m={"all": "ALL", "any": "ANY", "uni": "UNIFORM"},
)
statement("vote.sync.ballot.b32", "b32 pred b32", "GATHER(R(2), vote, BALLOT);")
statement(
    "ldmatrix.sync.aligned.$shape$s.b16",
    "b32*$shape_c []",
    "GATHER(~0u, load_matrices, $shape_c | $s_c);",
    shape={form.format(n): n for form in ("m8n8.x{}", "x{}.m8n8") for n in (1, 2, 4)},
    s={"": "GENERIC", ".shared": 0},
)
statement(
    "ldmatrix.sync.aligned.$shape$s.b16",
    "b32*$shape_c []",
    "GATHER(~0u, load_matrices, $shape_c | $s_c | TRANSPOSED);",
    shape={form.format(n): n for form in ("m8n8.x{}.trans", "x{}.trans.m8n8") for n in (1, 2, 4)},
    s={"": "GENERIC", ".shared": 0},
)
statement(
    "mma.sync.aligned.m16n8k16.row.col.f32.$t.$t.f32",
    "f32*4 b32*4 b32*2 f32*4",
    "GATHER(~0u, multiply_matrices, $t_c);",
    t={"f16": 0, "bf16": 1},
)

# The decoder's own, for the modifiers of floating-point instructions
statement(
    "!round.$r",
    "",
    "fesetround($r_c);",
    r={"rn": "FE_TONEAREST", "rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"},
)
value(
    "!flush.$t",
    UNARY,
    "fabs(a) < $t_c ? copysign(0, a) : a",
    t=dict.fromkeys(["f16", "f16x2"], "0x1p-14")
    | dict.fromkeys(["f32", "bf16", "bf16x2"], "0x1p-126")
    | {"f64": "0x1p-1022"},
)
value("!saturate.$t", UNARY, "a > 0 ? MIN(a, 1) : 0", t=REALS)
