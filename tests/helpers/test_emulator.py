"""The PTX emulator, against the host's arithmetic, CUDA's stated behaviour and broken kernels."""

import ctypes
import functools
import re
import shutil
import struct
import subprocess

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

from tests.helpers.emulator import Fault, Module, Unsupported, available

pytestmark = pytest.mark.skipif(not available(), reason="needs a C compiler")
SEEDS = range(4)


def launch(module, *arrays, entry="k", grid=1, block=1, shared=0, seed=0):
    grid, block = ((n, 1, 1) if isinstance(n, int) else n for n in (grid, block))
    memory = [(array.ctypes.data, array.nbytes) for array in arrays]
    parameters = b"".join(struct.pack("Q", address) for address, _ in memory)
    module.launch(entry, grid, block, shared, parameters, memory, seed)


def kernel(body, directives=""):
    """%in and %out point at the thread's own word of each argument, %own at its shared word."""
    statements = ";\n".join(body.split(";"))
    return Module(f""".version 8.0
        .target sm_80
        .address_size 64
        .const .align 4 .b8 table[8] = {{1, 2, 3}};
        .global .u32 counter = 7;
        .extern .shared .align 16 .b8 tile[];
        .visible .entry k(.param .u64 .ptr .align 1 p0, .param .u64 p1) {directives} {{
        .local .align 8 .b8 depot[16];
        .reg .pred %p<3>; .reg .b16 %h<4>; .reg .b32 %r<9>, %t, %own; .reg .b64 %d<4>, %in, %out;
        ld.param.u64 %in, [p0]; ld.param.u64 %out, [p1]; mov.u32 %t, %tid.x; mov.u32 %own, tile;
        mad.wide.u32 %in, %t, 4, %in; mad.wide.u32 %out, %t, 4, %out; mad.lo.u32 %own, %t, 4, %own;
        {statements};
        }}""")


def run(body, block=1, races=True, **options):
    """Gives the %r0 of each thread. The input counts from 100."""
    module = kernel(f"{body}; st.global.u32 [%out], %r0")
    module.detect_races, module.step_limit = races, 1_000_000
    out = np.zeros(block, np.uint32)
    launch(module, np.arange(100, 164, dtype=np.uint32), out, block=block, shared=256, **options)
    return out.tolist()


# Instructions, with results worked out from the manual


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("mov.u32 %r1, 0", 0x7FFF7FFF),
        ("ld.shared.u32 %r0, [tile+8]", 0x7FFF7FFF),
        ("ld.local.u32 %r0, [depot+12]", 0x7FFF7FFF),
        ("ld.const.u32 %r0, [table]", 0x030201),
        ("mov.u64 %d0, table; cvta.const.u64 %d0, %d0; ld.u8 %r0, [%d0+1]", 2),
        ("red.relaxed.gpu.global.add.u32 [counter], 2; ld.global.u32 %r0, [counter]", 9),
        ("st.u32 [%in], 0; ld.global.nc.u32 %r0, [%in+4]", 101),
        ("atom.cas.b32 %r1, [%in], 5, 1; atom.cas.b32 %r1, [%in], %r1, 2; ld.u32 %r0, [%in]", 2),
        ("st.u32 [%in], 1; red.add.f32 [%in], 0f00000001; ld.u32 %r0, [%in]", 0),
        ("st.local.u8 [depot], 254; ld.local.s8 %r0, [depot]", 0xFFFFFFFE),
        ("mov.u32 %r0, 1; { .reg .b32 %r0; mov.u32 %r0, 2; } @!%p0 mov.u32 %r1, 0", 1),
        ("mov.u32 %r1, 0x12345678; mov.b32 {_, %h0}, %r1; mov.b32 %r0, {%h0, %h0}", 0x12341234),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8740U", 0xFF774480),
        ("bfe.s32 %r0, 0x00000F00, 8, 4", 0xFFFFFFFF),
        ("bfe.u32 %r0, 0xF0000000, 30, 8", 3),
        ("bfi.b32 %r0, 0xABC, 0x11111111, 8, 8", 0x1111BC11),
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.s32 %r0, -8, 99", 0xFFFFFFFF),
        ("shf.r.clamp.b32 %r0, 1, 2, 40", 2),
        ("dp4a.u32.s32 %r0, 0xFF010203, 0xFF020202, 1000", 1000 - 255 + 12),
        ("dp2a.hi.s32.u32 %r0, 0xFFFF0003, 0xFF020000, 1000", 1000 - 255 + 6),
        ("cvt.sat.u8.s32 %r0, 300", 255),
        ("cvt.rni.s32.f32 %r0, 2.5", 2),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000", 0),
        ("cvt.rmi.u32.f32 %r0, -0.5", 0),
        ("cvt.rz.f32.u32 %r0, 0xFFFFFFFF", 0x4F7FFFFF),
        ("cvt.sat.f32.f32 %r0, 1.5", 0x3F800000),
        ("cvt.rn.f16x2.f32 %r0, 1.0, 65520.0", 0x3C007C00),
        ("cvt.rz.f16x2.f32 %r0, -1.0009, 99999.0", 0xBC007BFF),
        ("cvt.rm.bf16.f32 %h0, -1.001; cvt.u32.u16 %r0, %h0", 0xBF81),
        ("add.rp.f32 %r0, 1.0, 0f00000001", 0x3F800001),
        ("add.rp.ftz.f32 %r0, 1.0, 0f00000001", 0x3F800000),
        ("fma.rm.f32 %r0, 1.0, 1.0, 0f80000001", 0x3F7FFFFF),
        ("ex2.approx.f32 %r0, -127.0", 0x00400000),
        ("ex2.approx.ftz.f32 %r0, -127.0", 0),
        ("min.f32 %r0, 0.0, -0.0", 0x80000000),
        ("max.NaN.f32 %r0, 1.0, 0fFFC00000", 0x7FFFFFFF),
        ("set.ltu.u32.f32 %r0, 0f7FC00000, 1.0", 0xFFFFFFFF),
        ("mov.pred %p2, 0; setp.lt.and.s32 %p0|%p1, 2, 1, !%p2; selp.b32 %r0, 4, 5, %p1", 4),
        ("T: .branchtargets A, B; mov.u32 %r0, 1; brx.idx %r0, T; A: trap; B: membar.gl", 1),
    ],
)
def test_instruction(body, expected):
    assert run(body) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        "frobnicate.u32 %r0, %r1",
        "add.cc.f32 %r0, %r1, %r2",
        "add.u32 %r0, %r1",
        "add.u32 %r0, %r9, 1",
        "add.u32 1, %r0, 1",
        "add.u64 %d0, %r0, 1",
        "mov.u32 %r0, %clock",
        "ld.global.v4.u32 {%r0, %r1}, [%in]",
        ".texref image",
    ],
)
def test_what_is_not_understood_is_quoted(text):
    with pytest.raises(Unsupported, match=f"PTX line 12: .*{re.escape(text)}"):
        kernel(text)


# Faults

EXCHANGE = "st.shared.u32 [%own], %t; {}; xor.b32 %r1, %own, {}; ld.shared.u32 %r0, [%r1]"
COPY = "cp.async.ca.shared.global [%own], [%in], 4; cp.async.commit_group; "
FIRST = "setp.eq.u32 %p0, %t, 0; "
ROWS = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, "


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.u32 %r0, [%in+4]", r"block \(0, 0, 0\), thread \(63, 0, 0\).* outside global"),
        ("ld.global.u32 %r0, [counter+4]", "outside global"),
        ("st.shared.u32 [%own+4], 0", "offset 256 is outside the 256 bytes of shared"),
        ("ld.shared.u32 %r0, [%own+-4]", "offset -4 is outside"),
        ("ld.local.u32 %r0, [depot+16]", "16 bytes of local"),
        ("ld.const.u32 %r0, [table+8]", "8 bytes of const"),
        ("ld.param.u32 %r0, [p1+8]", "16 bytes of param"),
        ("mov.u64 %d0, tile; ld.u32 %r0, [%d0]", "outside global"),
        (FIRST + "@%p0 ld.global.v2.u32 {%r0, %r1}, [%in+4]", "misaligned 8.*\n.*line 13: @%p0"),
        (FIRST + "@%p0 cp.async.cg.shared.global [tile], [%in+8], 16", "misaligned 16.*global"),
        (FIRST + "@%p0 cp.async.cg.shared.global [tile+8], [%in], 16", "misaligned 16.*shared"),
        ("st.u8 [%in+3], 0; ld.global.nc.u32 %r0, [%in]", "non-coherent"),
        (ROWS + "[tile+8]", "misaligned 16"),
        (EXCHANGE.format("membar.cta", 4), "race"),
        (EXCHANGE.format("bar.warp.sync -1", 128), "race"),
        (EXCHANGE.format("bar.sync 0", 128) + "; st.shared.u32 [%own], 0", "race"),
        (ROWS + "[tile]; bar.warp.sync -1; " + FIRST + "@%p0 st.shared.u8 [tile+15], 0", "race"),
        ("st.shared.u32 [tile], %t", "race"),
        ("red.shared.add.u32 [tile], 1; ld.shared.u32 %r0, [tile]", "race"),
        (COPY + "bar.sync 0; ld.shared.u32 %r0, [%own]", "cp.async to it is in flight"),
        (COPY + "cp.async.wait_group 1; ld.shared.u32 %r0, [%own]", "in flight"),
        (COPY + "bar.sync 0; cp.async.wait_all; ld.shared.u32 %r0, [tile]", "race|in flight"),
        (FIRST + "@%p0 ret; bar.sync 0", "thread 0 does not reach this barrier: it has exited"),
        (FIRST + "@%p0 bar.sync 0; @!%p0 bar.sync 0", "waits at another"),
        (FIRST + "@!%p0 shfl.sync.bfly.b32 %r0, %t, 1, 31, -1", "deadlock: thread 0"),
        ("shfl.sync.bfly.b32 %r0, %t, 1, 31, 0xFFFF", "not in its own mask"),
        ("L: bra L", "runaway"),
        ("L: bar.sync 0; bra L", "runaway"),
    ],
)
def test_fault(body, message, seed):
    with pytest.raises(Fault, match=message):
        run(body, block=64, seed=seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_synchronised_kernels_pass(seed):
    go = functools.partial(run, block=64, seed=seed)
    assert go(EXCHANGE.format("bar.sync 0", 128), grid=3) == [t ^ 32 for t in range(64)]
    assert go(EXCHANGE.format("bar.warp.sync -1", 4)) == [t ^ 1 for t in range(64)]
    assert go(COPY + "cp.async.wait_group 0; ld.shared.u32 %r0, [%own]") == [*range(100, 164)]
    go(COPY + "mov.u32 %r0, 0", grid=2)
    go("mad.lo.u32 %r1, %t, -3, %own; st.shared.u8 [%r1], %t")  # neighbouring bytes
    spin = "@%p0 st.u32 [counter], 0; L: ld.volatile.u32 %r0, [counter]; setp.ne.u32 %p1, %r0, 0"
    assert run(f"{FIRST}{spin}; @%p1 bra L", block=4, seed=seed) == [0] * 4


def test_without_race_detection_missing_synchronisation_changes_results():
    results = [run(EXCHANGE.format("membar.cta", 128), 64, races=False, seed=s) for s in (0, 1)]
    assert results[0] == [0x7FFF7FFF] * 32 + [*range(32)]
    assert results[1] == [*range(32, 64)] + [0x7FFF7FFF] * 32
    early = "st.shared.u32 [%own], 0; " + COPY + "ld.shared.u32 %r0, [%own]"
    assert run(early, races=False) == [0x7FFF7FFF]


def test_short_copies_are_filled_with_zeros():
    copy = "cp.async.ca.shared.global [tile], {}; cp.async.wait_all; ld.shared.v2.u32 {}, [tile]"
    assert run(copy.format("[%in+248], 8, 4", "{%r0, _}")) == [162]
    assert run(copy.format("[%in+248], 8, 4", "{_, %r0}")) == [0]
    assert run(copy.format("[1], 16, 0", "{%r0, _}")) == [0]


def test_seeds_vary_the_order_of_blocks_and_threads():
    def order(position, count, **sizes):
        module = kernel(
            f"ld.param.u64 %d0, [p1]; atom.add.u32 %r0, [counter], 1; mov.u32 %r1, {position}; "
            "mad.wide.u32 %d0, %r0, 4, %d0; st.u32 [%d0+-28], %r1"
        )
        out = np.zeros(count, np.uint32)
        launch(module, out, out, **sizes)
        return out.tolist()

    for position, sizes in (("%tid.x", {"block": 70}), ("%ctaid.z", {"grid": (1, 1, 70)})):
        orders = [order(position, 70, seed=seed, **sizes) for seed in SEEDS]
        assert (
            orders[0] == orders[1][::-1] == sorted(orders[2]) == sorted(orders[3]) == [*range(70)]
        )
        assert len(set(map(tuple, orders))) == len(SEEDS)


@pytest.mark.parametrize(
    ("directives", "options", "message"),
    [
        ("", {"grid": 0}, "grid"),
        ("", {"grid": (1, 65536, 1)}, "grid"),
        ("", {"block": (1, 1, 65)}, "block"),
        ("", {"block": (64, 32, 1)}, "more than 1024"),
        ("", {"shared": 228 * 1024}, "shared memory"),
        (".maxntid 8, 4", {"block": 33}, "more than 32"),
        (".reqntid 64 .minnctapersm 2", {"block": 32}, r"required \(64, 1, 1\)"),
    ],
)
def test_illegal_launch(directives, options, message):
    module = kernel("ret", directives)
    assert module.entries["k"].parameter_sizes == [8, 8]
    with pytest.raises(Fault, match=message):
        launch(module, np.zeros(1), np.zeros(1), **options)


# The same LLVM IR, compiled for a GPU and for the host

DTYPES = {"half": np.float16, "bfloat": ml_dtypes.bfloat16, "float": np.float32, "double": float}
COUNT = 512


def samples(rng, element, count):
    """Random bits, small numbers and the type's edge cases."""
    dtype = np.dtype(DTYPES.get(element) or f"i{int(element[1:]) // 8}")
    if element in DTYPES:
        info = ml_dtypes.finfo(dtype)
        edges = [0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan, info.max, info.tiny]
    else:
        edges = [0, 1, -1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    choices = [
        rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype),
        rng.uniform(-100, 100, count).astype(dtype),
        rng.choice(np.array(edges, dtype), count),
    ]
    return np.stack(choices)[rng.integers(0, 3, count), np.arange(count)]


def compile_ir(source, triple, cpu="", features=""):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    return module, machine


def function(kind, rows, header, index):
    """Row j, of instructions on %a, %b and %c of type T, gives out[j, i] from in[:, i].

    K(1) is a constant of type T, and V(i1) is T with other elements.
    """
    lines = [f"define {header} {{", index]
    for j, name in enumerate("abc"):
        lines += [f"%p{name} = getelementptr [{COUNT} x T], ptr %in, i32 {j}, i32 %i"]
        lines += [f"%{name} = load T, ptr %p{name}"]
    for j, row in enumerate(rows):
        *steps, last = re.sub(r"%([x-z])\b", rf"%\g<1>{j}", row).split(";")
        lines += [*steps, f"%r{j} = {last}"]
        lines += [f"%q{j} = getelementptr [{COUNT} x T], ptr %out, i32 {j}, i32 %i"]
        lines += [f"store T %r{j}, ptr %q{j}"]
    text = "\n".join([*lines, "ret void }"])
    element = kind.strip("<>").split()[-1]
    text = re.sub(r"\bK\((\S+?)\)", r"splat (E \1)", text)
    if "<" not in kind:
        text = re.sub(r"splat \(\w+ (\S+?)\)", r"\1", text)
    text = re.sub(r"\bV\((\w+)\)", kind.replace(element, r"\1"), text)
    return re.sub(r"\bE\b", element, re.sub(r"\bT\b", kind, text))


def arrays(rng, kind, rows):
    *lanes, element = kind.strip("<>").split(" x ")
    inputs = samples(rng, element, 3 * COUNT * int(*lanes or [1])).reshape(3, -1)
    return inputs, np.zeros((len(rows), inputs.shape[1]), inputs.dtype)


def on_emulator(kind, rows, inputs, out, architecture):
    index = "%i = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()"
    source = function(kind, rows, "ptx_kernel void @k(ptr %in, ptr %out)", index)
    module, machine = compile_ir(source, "nvptx64-nvidia-cuda", architecture, "+ptx80")
    launch(Module(machine.emit_assembly(module)), inputs, out, block=COUNT)


def on_host(kind, rows, inputs, out):
    source = function(kind, rows, "void @k(ptr %in, ptr %out, i32 %i)", "")
    with llvm.create_mcjit_compiler(*compile_ir(source, llvm.get_process_triple())) as engine:
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
        for i in range(COUNT):
            signature(engine.get_function_address("k"))(inputs.ctypes.data, out.ctypes.data, i)


def assert_same(rows, actual, expected):
    for row, got, want in zip(rows, actual, expected, strict=True):
        with np.errstate(invalid="ignore"):
            same = (got.view(f"u{got.itemsize}") == want.view(f"u{got.itemsize}")) | (
                (got != got) & (want != want)
            )
        assert same.all(), (row, got[~same][:4], want[~same][:4])


def calls(names, *operands):
    return [f"call T @llvm.{name}({', '.join(operands)})" for name in names.split()]


def selections(compare, tests):
    return [
        f"%x = {compare} {test} T %a, %b; select V(i1) %x, T %c, T %a" for test in tests.split()
    ]


def integer_rows(bits):
    wide, small = f"V(i{2 * bits})", f"%x = and T %b, K({bits - 1})"
    divisor = "%x = and T %b, K(-3); %y = or T %x, K(1)"
    return [
        *(f"{op} T %a, %b" for op in ("add", "sub", "mul", "and", "or", "xor")),
        *(f"{small}; {op} T %a, %x" for op in ("shl", "lshr", "ashr")),
        *(f"{divisor}; {op} T %a, %y" for op in ("udiv", "sdiv", "urem", "srem")),
        *(f"{op} T %a, K(7)" for op in ("udiv", "sdiv", "urem", "srem")),
        *selections("icmp", "eq ne ult ule ugt uge slt sle sgt sge"),
        *calls("smin smax umin umax sadd.sat usub.sat", "T %a", "T %b"),
        *calls("ctpop bitreverse", "T %a"),
        *calls("abs ctlz cttz", "T %a", "i1 false"),
        *calls("fshl fshr", "T %a", "T %b", "T %c"),
        "%x = mul T %a, %b; add T %x, %c",
        "%x = lshr T %a, K(2); and T %x, K(15)",
        "%x = trunc T %a to V(i1); %y = icmp slt T %b, %c; "
        "%z = xor V(i1) %x, %y; sext V(i1) %z to T",
        *(
            f"%x = {ext} T %a to {wide}; %y = {ext} T %b to {wide}; %z = mul {wide} %x, %y; "
            f"%{ext} = lshr {wide} %z, splat (i{2 * bits} {bits}); trunc {wide} %{ext} to T"
            for ext in ("sext", "zext")
        ),
        *(
            f"%x = {s}itofp T %a to V({real}); %y = fmul V({real}) %x, %x; "
            f"call T @llvm.fpto{s}i.sat(V({real}) %y)"
            for s in "su"
            for real in ("float", "double")
        ),
    ]


FLOAT_ROWS = [
    *(f"{op} T %a, %b" for op in ("fadd", "fsub", "fmul", "fdiv")),
    "fneg T %a",
    "fdiv T K(1.0), %a",
    *selections("fcmp", "oeq one olt ole ogt oge ord uno ueq une ult ule ugt uge"),
    *calls("sqrt fabs floor ceil trunc roundeven round", "T %a"),
    *calls("copysign minimum maximum minimumnum maximumnum", "T %a", "T %b"),
    *calls("fma", "T %a", "T %b", "T %c"),
    *(
        f"%x = call V(i{n}) @llvm.fpto{s}i.sat(T %a); {s}itofp V(i{n}) %x to T"
        for s in "su"
        for n in (8, 32, 64)
    ),
]


@pytest.mark.parametrize(
    "kind", ["i8", "i16", "i32", "i64", "<4 x i8>", "<2 x i16>", "float", "<4 x float>", "double"]
)
def test_llvm_agrees_with_the_host(kind, rng):
    bits = re.search(r"i(\d+)", kind)
    rows = integer_rows(int(bits[1])) if bits else FLOAT_ROWS
    inputs, expected = arrays(rng, kind, rows)
    on_host(kind, rows, inputs, expected)
    for architecture in ("sm_80", "sm_90"):
        actual = np.zeros_like(expected)
        on_emulator(kind, rows, inputs, actual, architecture)
        assert_same(rows, actual, expected)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("kind", ["half", "<2 x half>", "bfloat", "<2 x bfloat>"])
def test_halves_agree_with_numpy(kind, architecture, rng):
    """Not every host can compile these types without a runtime library."""
    widen = "%x = fpext T %a to V(float); %y = fmul V(float) %x, %x"
    rows = {
        "fadd T %a, %b": lambda a, b, c: a + b,
        "fsub T %a, %b": lambda a, b, c: a - b,
        "fmul T %a, %b": lambda a, b, c: a * b,
        "fdiv T %a, %b": lambda a, b, c: a / b,
        "fneg T %a": lambda a, b, c: -a,
        "call T @llvm.fabs(T %a)": lambda a, b, c: abs(a),
        "call T @llvm.floor(T %a)": lambda a, b, c: np.floor(a),
        "call T @llvm.copysign(T %a, T %b)": lambda a, b, c: np.copysign(a, b),
        "call T @llvm.maximum(T %a, T K(1.0))": lambda a, b, c: np.maximum(a, 1),
        selections("fcmp", "olt")[0]: lambda a, b, c: np.where(a < b, c, a),
        f"{widen}; fptrunc V(float) %y to T": lambda a, b, c: a * a,
    }
    inputs, actual = arrays(rng, kind, rows)
    on_emulator(kind, rows, inputs, actual, architecture)
    with np.errstate(all="ignore"):
        expected = [f(*inputs.astype(np.float32)).astype(inputs.dtype) for f in rows.values()]
    assert_same(rows, actual, expected)


# Fragment layouts, against those that CUTLASS states as shapes and strides


def layout(shape, strides):
    """[lane, value] -> position. The first extent varies fastest, and lanes come first."""
    return (
        (np.array(strides) @ np.indices(shape).reshape(len(shape), -1, order="F")).reshape(-1, 32).T
    )


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_mma_layout(name, dtype, rng):
    a, b, c = (rng.integers(-9, 10, shape) for shape in ((16, 16), (8, 16), (16, 8)))
    accumulator = layout((4, 8, 2, 2), (32, 1, 16, 8))
    fragments = [
        a.ravel("F")[layout((4, 8, 2, 2, 2), (32, 1, 16, 8, 128))].astype(dtype, "C"),
        b.ravel("F")[layout((4, 8, 2, 2), (16, 1, 8, 64))].astype(dtype, "C"),
    ]
    inputs = np.hstack([part.view(np.uint32) for part in fragments]).T.copy()
    out = c.ravel("F")[accumulator].T.astype(np.float32, "C")
    sums = "{%s0, %s1, %s2, %s3}"
    module = kernel(
        ".reg .f32 %s<4>;"
        + "".join(f"ld.u32 %r{k}, [%in+{128 * k}];" for k in range(6))
        + "".join(f"ld.f32 %s{k}, [%out+{128 * k}];" for k in range(4))
        + f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 "
        + f"{sums}, {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {sums}"
        + "".join(f"; st.f32 [%out+{128 * k}], %s{k}" for k in range(4))
    )
    launch(module, inputs, out, block=32)
    np.testing.assert_array_equal(out.T, (a @ b.T + c).ravel("F")[accumulator])
    with pytest.raises(Fault, match="needs 32 lanes"):
        launch(module, inputs, out, block=16)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize(("form", "strides"), [("", (2, 8, 1, 64)), (".trans", (16, 1, 8, 64))])
def test_ldmatrix_layout(count, form, strides, rng):
    rows = rng.permutation(32)
    addresses = np.where(np.arange(32) < 8 * count, 16 * rows, 1).astype(np.uint32)
    module = kernel(
        "mad.lo.u32 %r5, %t, 0x20002, 0x10000; "
        + "".join(
            f"add.u32 %r6, %r5, {0x400040 * k}; st.shared.u32 [%own+{128 * k}], %r6;"
            for k in range(4)
        )
        + "bar.sync 0; ld.u32 %r4, [%in]; mov.u32 %r5, tile; add.u32 %r4, %r4, %r5;"
        + f"ldmatrix.sync.aligned.m8n8.x{count}{form}.shared.b16 "
        + f"{{{', '.join(f'%r{k}' for k in range(count))}}}, [%r4]"
        + "".join(f"; st.u32 [%out+{128 * k}], %r{k}" for k in range(count))
    )
    out = np.zeros((count, 32, 2), np.uint16)
    launch(module, addresses, out, block=32, shared=512)
    expected = np.arange(256).reshape(32, 8)[rows].ravel()[layout((4, 8, 2, count), strides)]
    np.testing.assert_array_equal(np.hstack(out), expected)


# NVIDIA's own compiler

CUDA = """
extern "C" __global__ void shuffles(int *out) {
    int t = threadIdx.y * blockDim.x + threadIdx.x, *o = out + t;
    for (int width = 8; width <= 32; width *= 4, o += 4 * 64) {
        o[0] = __shfl_up_sync(~0u, t, 3, width);
        o[64] = __shfl_down_sync(~0u, t, 3, width);
        o[128] = __shfl_xor_sync(~0u, t, 5, width);
        o[192] = __shfl_sync(~0u, t, 3 * t, width);
    }
}
extern "C" __global__ void library(const float *x, float *y) {
    int t = threadIdx.x;
    y[t] = expf(x[t]), y[64 + t] = logf(x[t]), y[128 + t] = tanhf(x[t]), y[192 + t] = sinf(x[t]);
    y[256 + t] = powf(x[t], 1.5f), y[320 + t] = log1p(exp((double)x[t]));
}
extern "C" __global__ void histogram(const uchar4 *x, float *counts) {
    __shared__ unsigned bins[256];
    for (int k = threadIdx.x; k < 256; k += blockDim.x) bins[k] = 0;
    __syncthreads();
    uchar4 v = x[blockIdx.x * blockDim.x + threadIdx.x];
    atomicAdd(bins + v.x, 1), atomicAdd(bins + v.y, 1);
    atomicAdd(bins + v.z, 1), atomicAdd(bins + v.w, 1);
    __syncthreads();
    for (int k = threadIdx.x; k < 256; k += blockDim.x) atomicAdd(counts + k, (float)bins[k]);
}
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_kernels_from_nvcc(tmp_path, rng):
    (tmp_path / "k.cu").write_text(CUDA)
    subprocess.run(["nvcc", "-ptx", "-arch=sm_80", "k.cu"], cwd=tmp_path, check=True)
    module = Module((tmp_path / "k.ptx").read_text())

    t, out = np.arange(64), np.zeros((2, 4, 64), np.int32)
    launch(module, out, entry="shuffles", block=(16, 4, 1), seed=2)
    for width, (up, down, butterfly, index) in zip((8, 32), out, strict=True):
        np.testing.assert_array_equal(up, np.where(t % width >= 3, t - 3, t))
        np.testing.assert_array_equal(down, np.where(t % width + 3 < width, t + 3, t))
        np.testing.assert_array_equal(butterfly, t ^ 5)
        np.testing.assert_array_equal(index, t - t % width + 3 * t % width)

    x, y = rng.uniform(0, 9, 64).astype(np.float32), np.zeros((6, 64), np.float32)
    launch(module, x, y, entry="library", block=64)
    expected = [np.exp(x), np.log(x), np.tanh(x), np.sin(x), x**1.5, np.logaddexp(0, x)]
    np.testing.assert_allclose(y, expected, rtol=1e-6)

    data, counts = rng.integers(0, 256, 5 * 96 * 4, np.uint8), np.zeros(256, np.float32)
    launch(module, data, counts, entry="histogram", grid=5, block=96, seed=3)
    np.testing.assert_array_equal(counts, np.bincount(data, minlength=256))
