"""The verifier refuses a malformed function for each rule, and accepts what is well formed.

All other tests show that it accepts real kernels, since conftest.py turns it on for them.
"""

import re

import pytest

from kernweave.backend import ptx_text
from kernweave.backend.codegen import Modules
from kernweave.backend.pool.threads import launch, worker_routine
from kernweave.loopir.function import (
    BIT,
    F32,
    F64,
    I32,
    I64,
    POINTER,
    U8,
    U32,
    Function,
    Instruction,
    Type,
    Value,
)
from kernweave.loopir.grid import GridFunction
from kernweave.loopir.matrices import MatrixUse
from kernweave.loopir.rules import RULES
from kernweave.loopir.verify import MalformedFunction, verify_function
from kernweave.machine.target import TARGETS
from tests.helpers.stand_ins import KERNELS

FLOATS, WORDS, MASK, POINTERS = F32.of(4), I32.of(4), BIT.of(4), POINTER.of(4)
CALLEE = Function("callee", [POINTER, I64], I32)
AMX = KERNELS["tdpbf16ps"]
CPU_ONLY = (
    "dot fraction scale stream prefetch text call pause flush_denormals cpuid saved_registers "
    "static_word matrix_granted matrix_begin matrix_end matrix_zero matrix_load matrix_store "
    "matrix_dot opaque dot_halves add_halves look_up pinned"
)
GPU_ONLY = (
    "special barrier butterfly shared_memory aligned add_atomically vector start_copy group_copies "
    "await_copies load_matrices two_halves mma rough_exp2"
)
ARITHMETIC = (
    "add sub mul div rem shl shr and or xor eq ne lt le neg abs sqrt floor ceil round copysign fma"
)


def new_function(device="cpu", returns=None):
    if device == "gpu":
        return GridFunction((32, 1, 1))
    return Function("sample", [POINTER, I64], returns)


def add_instruction(f, op, result, operands, detail=None):
    """Adds an instruction past the builder's own checks. Its operands are zeros of these types."""
    values = tuple(Value(f, type, 0) for type in operands)
    f.body.append(Instruction(op, result and Value(f, result), values, detail))


def assert_refused(f, rule):
    with pytest.raises(MalformedFunction, match=re.escape(rule)):
        verify_function(f)


# Each row has an instruction, its result, its operands, its detail and the rule that it breaks.
MALFORMED = [
    ("add", F32, [F32, F64], None, "its operands must have one type"),
    ("add", FLOATS, [FLOATS, F32], None, "its operands must have one type"),
    ("div", I32, [I32, U32], None, "its operands must have one type"),
    ("add", F64, [F32, F32], None, "its result must be f32"),
    ("add", None, [F32, F32], None, "its result must be f32"),
    ("sub", POINTER, [POINTER, POINTER], None, "must be floats or signed integers or unsigned"),
    ("mul", BIT, [BIT, BIT], None, "must be floats or signed integers or unsigned"),
    ("rem", BIT, [BIT, BIT], None, "must be floats or signed integers or unsigned"),
    *((op, F32, [F32, F32], None, "must be signed integers or") for op in ("shl", "shr")),
    *((op, F32, [F32, F32], None, "integers or booleans") for op in ("and", "or", "xor")),
    *((op, BIT, [FLOATS] * 2, None, "its result must be bitx4") for op in ("eq", "ne", "lt", "le")),
    *((op, I32, [I32], None, "must be floats") for op in ("neg", "abs", "sqrt")),
    *((op, I32, [I32], None, "must be floats") for op in ("floor", "ceil", "round")),
    ("copysign", I32, [I32, I32], None, "must be floats"),
    ("fma", F32, [F32, F32, F64], None, "its operands must have one type"),
    ("opaque", I64, [F32], None, "its operands must be (i64)"),
    ("fraction", FLOATS, [FLOATS], None, "its operands must be (f32x16)"),
    ("scale", F32.of(16), [F32.of(16), I32.of(16)], None, "must be (f32x16, f32x16)"),
    ("dot", WORDS, [WORDS] * 4, KERNELS["pmaddubsw"], "wrong number of operands"),
    ("dot", FLOATS, [FLOATS, WORDS, WORDS], KERNELS["fma"], "a micro-kernel of narrow numbers"),
    ("dot", FLOATS, [FLOATS, WORDS, WORDS], KERNELS["sdot"], "a vector of i32 for integers"),
    ("dot", WORDS, [WORDS] * 3, KERNELS["vdpbf16ps"], "and of f32 for floats"),
    ("dot", WORDS, [WORDS, WORDS, U8.of(16)], KERNELS["sdot"], "a 32-bit integer for each sum"),
    ("dot", WORDS, [WORDS] * 5, KERNELS["vpdpbusd"], "several pairs of words need headroom"),
    ("dot_halves", WORDS, [WORDS, I32.of(8)], None, "must be equal vectors of i32"),
    *((op, FLOATS, [FLOATS], None, "vectors of i32") for op in ("add_halves", "look_up", "pinned")),
    ("matrix_granted", I64, [], MatrixUse(AMX), "its result must be bit"),
    ("matrix_begin", None, [], AMX, "must be the use of a matrix micro-kernel"),
    ("matrix_end", None, [], MatrixUse(AMX, (0,)), "must name 0 different registers"),
    ("matrix_zero", None, [], MatrixUse(AMX, (8,)), "the engine has no such register"),
    ("matrix_load", None, [I64], MatrixUse(AMX, (0,), 64), "its operands must be (pointer)"),
    ("matrix_store", None, [POINTER], MatrixUse(AMX, (0,), 32), "its rows must not overlap"),
    ("matrix_dot", None, [], MatrixUse(AMX, (0, 4, 4)), "must name 3 different registers"),
    ("static_word", I64, [], None, "its result must be pointer"),
    ("rough_exp2", F64, [F64], None, "its operands must be (f32)"),
    ("select", F32, [BIT, F32, F64], None, "its two choices must have one type"),
    ("select", F32, [I32, F32, F32], None, "its condition must be one bit"),
    ("select", FLOATS, [BIT.of(8), FLOATS, FLOATS], None, "or a bit for each lane"),
    ("convert", F32, [WORDS], None, "must keep the number of lanes"),
    ("convert", F32, [F32], None, "must change the type"),
    ("convert", POINTER, [F64], None, "a pointer converts only to or from an integer"),
    ("convert", BIT, [POINTER], None, "a pointer converts only to or from an integer"),
    ("convert", None, [F32], None, "it must have a result"),
    ("convert", Type("f", 8), [F32], None, "is not a type of the IR"),
    ("bitcast", F64, [I32], None, "must keep the number of bits"),
    ("bitcast", I64, [POINTER], None, "never bitcast"),
    ("splat", F32.of(8), [FLOATS], None, "must turn a scalar into a vector"),
    ("splat", WORDS, [F32], None, "its result must be f32x4"),
    ("shuffle", F32.of(2), [FLOATS, F32.of(8)], (0, 1), "must be vectors of one type"),
    ("shuffle", F32.of(2), [F32, F32], (0, 1), "must be vectors of one type"),
    ("shuffle", F32, [FLOATS, FLOATS], (), "must be a tuple of picks"),
    ("shuffle", F32.of(2), [FLOATS, FLOATS], (0, 8), "each pick must be a lane of an operand"),
    ("shuffle", F32.of(2), [FLOATS, FLOATS], (-1, 7), "each pick must be a lane of an operand"),
    ("shuffle", F32, [FLOATS, FLOATS], (4,), "a single pick must be a lane of the first operand"),
    ("shuffle", FLOATS, [FLOATS, FLOATS], (0, 7), "its result must be f32x2"),
    ("any", BIT, [WORDS], None, "must be a vector of bits"),
    ("vector", F32.of(2), [F32, I32], None, "must be scalars of one type"),
    ("vector", FLOATS, [F32, F32], None, "its result must be f32x2"),
    ("local", POINTER, [], (F32, -1), "must be a type and a constant count"),
    ("local", POINTER, [], (F32, 1), "it belongs in the entry block"),
    ("table", POINTER, [], [1, 2.5], "must be integers, texts or functions"),
    ("text", POINTER, [], b"bytes", "its detail must be a text"),
    ("offset", POINTER, [I64, I64], F32, "its base must be one pointer"),
    ("offset", POINTER, [POINTER, U32], F32, "its steps must be signed integers"),
    ("offset", POINTER, [POINTER, I64], 4, "must be the type of an element"),
    ("offset", POINTER, [POINTER, I64.of(4)], F32, "its result must be pointerx4"),
    ("load", F32, [I64], None, "its address must be one pointer"),
    ("load", F32.of(8), [POINTERS], None, "or a pointer for each lane"),
    ("load", F32, [POINTER, BIT], None, "only a vector can be masked"),
    ("load", F32.of(8), [POINTER, MASK], None, "its mask must have a bit for each lane"),
    ("store", None, [POINTERS, F32], None, "or a pointer for each lane"),
    ("store", None, [POINTER, FLOATS, WORDS], None, "its mask must have a bit for each lane"),
    ("store", F32, [POINTER, F32], None, "its result must be nothing"),
    ("atomic", I64, [POINTER, I64], "xor", "must be load, add, swap or compare_swap"),
    ("atomic", I64, [POINTER, I64], "compare_swap", "its operands must be (pointer, i64, i64)"),
    ("atomic", I64, [POINTER, I32], "add", "its operands must be (pointer, i64)"),
    ("stream", None, [POINTERS, FLOATS], None, "must store a vector at one pointer"),
    ("claim", None, [POINTERS], None, "its operands must be (pointer)"),
    ("prefetch", None, [POINTER], 0, "a cache level from 1 to 3"),
    ("prefetch", None, [POINTERS], 1, "its operands must be (pointer)"),
    ("block", I64, [], None, "its result must be nothing"),
    ("when", None, [MASK], None, "its operands must be (bit)"),
    ("loop", I64, [I64, I32], 1, "its start and stop must be (i64, i64)"),
    ("loop", I64, [I64, I64], 0, "its step must be a positive integer"),
    ("forever", I64, [], None, "its result must be nothing"),
    ("leave", None, [], None, "it must be inside a loop"),
    ("return", None, [I64], None, "the function must return nothing"),
    ("call", I32, [POINTER], CALLEE, "the arguments of 'callee' must be (pointer, i64)"),
    ("call", I32, [POINTER, I32], CALLEE, "the arguments of 'callee' must be (pointer, i64)"),
    ("call", I64, [POINTER, I64], CALLEE, "its result must be i32"),
    ("call", None, [], GridFunction((1, 1, 1)), "a grid function cannot be called"),
    ("call", None, [], CALLEE.parameters[1], "must be a function, a name or a pointer"),
    ("call", None, [], CALLEE.parameters[0], "belongs to the function 'callee'"),
    ("pause", I32, [], None, "its result must be nothing"),
    ("flush_denormals", I32, [], None, "its result must be nothing"),
    ("cpuid", U32, [], (7, 0, 4), "a register from 0 to 3"),
    ("saved_registers", I64, [], None, "its result must be u32"),
    ("special", I32, [], "tid.w", "a coordinate of tid or ctaid"),
    ("barrier", I32, [], None, "its result must be nothing"),
    ("butterfly", U32, [U32], 32, "a power of two from 1 to 16"),
    ("butterfly", F32, [F32], 1, "its operands must be (u32)"),
    ("shared_memory", I64, [], None, "its result must be pointer"),
    ("aligned", POINTER, [POINTER], 12, "a power of two from 1 to 16"),
    ("add_atomically", None, [POINTER, I32], None, "must add one float at one pointer"),
    ("add_atomically", None, [POINTER, FLOATS], None, "must add one float at one pointer"),
    ("start_copy", None, [POINTER, POINTER, I32], 2, "a power of two from 4 to 16"),
    ("start_copy", None, [POINTER, POINTER, I64], 4, "must be (pointer, pointer, i32)"),
    ("group_copies", I32, [], None, "its result must be nothing"),
    ("await_copies", None, [], -1, "a count of groups"),
    ("await_copies", None, [], None, "a count of groups"),
    ("load_matrices", U32.of(2), [POINTER], False, "its result must be u32x4"),
    ("two_halves", U32, [F32, F32], "float32", "must be float16 or bfloat16"),
    ("mma", FLOATS, [F32] * 10, "float16", "its operands must be (u32, u32, u32, u32, u32, u32, f"),
]


@pytest.mark.parametrize(
    ("op", "result", "operands", "detail", "rule"), MALFORMED, ids=[row[0] for row in MALFORMED]
)
def test_a_malformed_instruction_is_refused(op, result, operands, detail, rule):
    f = new_function("gpu" if op in GPU_ONLY.split() else "cpu")
    add_instruction(f, op, result, operands, detail)
    assert_refused(f, rule)


def test_each_rule_has_a_malformed_case():
    assert {row[0] for row in MALFORMED} == set(RULES)


def test_the_rules_and_the_printers_know_the_same_instructions():
    methods = [name for name in dir(ptx_text._GridPrinter) if name.startswith("_print_")]
    assert {name.removeprefix("_print_") for name in methods} | {*ARITHMETIC.split()} == set(RULES)


def test_an_instruction_without_a_rule_is_refused():
    f = new_function()
    f.effect("fence")
    assert_refused(f, "the table of rules has no such instruction")


@pytest.mark.parametrize("op", sorted(RULES.keys() - {"call", "vector"}))  # those take any number
def test_too_many_operands_are_refused(op):
    f = new_function("gpu" if op in GPU_ONLY.split() else "cpu")
    add_instruction(f, op, None, [I64] * 12)
    assert_refused(f, "it has the wrong number of operands")


@pytest.mark.parametrize("op", [*CPU_ONLY.split(), *GPU_ONLY.split()])
def test_an_instruction_of_the_other_device_is_refused(op):
    is_for_gpu = op in GPU_ONLY.split()
    f = new_function("cpu" if is_for_gpu else "gpu")
    f.effect(op)
    assert_refused(f, "only in a grid function" if is_for_gpu else "only in a function for a CPU")


def test_the_error_names_the_function_the_instruction_and_the_rule():
    f = new_function()
    address, count = f.parameters
    with f.loop(0, count) as place, f.when(place > 2):
        f.emit("add", I64, place, f.load(address, F32))
    with pytest.raises(MalformedFunction) as refusal:
        verify_function(f)
    assert str(refusal.value) == (
        "function 'sample', at `i64 %v8 = add(i64 %v4, f32 %v7)`, in when, in loop: "
        "its operands must have one type"
    )


@pytest.mark.parametrize(
    ("type", "constant", "rule"),
    [
        (WORDS, (1, 2, 3), "a tuple must give each lane of a vector"),
        (I32, 0.5, "an integer constant must be a whole number"),
        (I32, float("inf"), "an integer constant must be a whole number"),
        (POINTER, 64, "the only constant pointer is null"),
        (Type("p", 32), 0, "is not a type of the IR"),
        (F32.of(0), 0, "is not a type of the IR"),
    ],
)
def test_a_malformed_constant_is_refused(type, constant, rule):
    f = new_function()
    f.store(f.parameters[0], Value(f, type, constant))
    assert_refused(f, rule)


def test_a_constant_mask_with_a_gap_is_refused_unless_it_gathers():
    f = new_function()
    mask = Value(f, MASK, (True, False, True, False))
    f.load(f.parameters[0].at(f.lane_numbers(4)), FLOATS, mask)
    verify_function(f)
    f.load(f.parameters[0], FLOATS, mask)
    assert_refused(f, "the active lanes of a constant mask must come first")


@pytest.mark.parametrize(
    "block",
    [
        lambda f: f.when(f.value(1, BIT)),
        lambda f: f.loop(0, 4),
        lambda f: f.forever(),
        lambda f: f.inside(f.effect("block").body),
    ],
)
def test_a_value_cannot_be_used_after_its_block(block):
    f = new_function()
    with block(f):
        inner = f.parameters[1] + 1
        f.store(f.parameters[0], inner)
    verify_function(f)
    f.store(f.parameters[0], inner)
    assert_refused(f, f"%v{inner.number} was defined in a block that has ended")


def test_a_counter_cannot_be_used_after_its_loop():
    f = new_function()
    with f.loop(0, 4) as counter:
        pass
    f.store(f.parameters[0], counter)
    assert_refused(f, "was defined in a block that has ended")


def test_a_value_cannot_be_used_in_the_other_branch():
    f = new_function()
    with f.when(f.parameters[1] > 0):
        inner = f.parameters[1] + 1
    with f.otherwise():
        f.store(f.parameters[0], inner)
    assert_refused(f, "was defined in a block that has ended")


def test_the_entry_block_runs_first_even_if_it_is_written_last():
    f = new_function()
    late = f.parameters[1] + 1
    with f.inside(f.entry):
        f.store(f.parameters[0], late)
    assert_refused(f, "is used before it is defined")


@pytest.mark.parametrize("foreign", [CALLEE.parameters[1], Value(CALLEE, I64, 1)])
def test_a_value_of_another_function_is_refused(foreign):
    f = new_function()
    f.store(f.parameters[0], foreign)
    assert_refused(f, "belongs to the function 'callee'")


@pytest.mark.parametrize(
    ("result", "rule"),
    [
        (lambda f: f.parameters[1], "a value may be defined only once"),
        (lambda f: Value(f, I64, 1), "it defines a value that is a constant"),
        (lambda f: CALLEE.parameters[1], "it defines a value of another function"),
    ],
)
def test_a_result_must_be_a_new_value(result, rule):
    f = new_function()
    f.body.append(Instruction("load", result(f), (f.parameters[0],)))
    assert_refused(f, rule)


@pytest.mark.parametrize(
    "misuse", [lambda f, x: x.set(f.value(1.0, FLOATS)), lambda f, x: f.load(x.address, F64)]
)
def test_a_variable_keeps_its_type(misuse):
    f = new_function()
    misuse(f, f.variable(0.0, F32))
    assert_refused(f, "the variable at its address holds f32")


@pytest.mark.parametrize(
    ("op", "block", "rule"),
    [("pause", "body", "cannot hold a body"), ("forever", "otherwise", "cannot hold an `other")],
)
def test_a_block_that_would_be_dropped_is_refused(op, block, rule):
    f = new_function()
    with f.inside(getattr(f.effect(op), block)):
        f.effect("pause")
    assert_refused(f, rule)


def test_a_leave_after_its_loop_is_refused():
    f = new_function()
    with f.loop(0, 4):
        f.leave_if(f.parameters[1] > 0)
    verify_function(f)
    f.leave_if(f.parameters[1] > 0)
    assert_refused(f, "in when: it must be inside a loop")


@pytest.mark.parametrize("operands", [[], [I64]])
def test_a_return_must_give_the_result(operands):
    f = new_function(returns=I32)
    add_instruction(f, "return", None, operands)
    assert_refused(f, "the function must return i32")


def test_both_branches_must_return():
    f = new_function(returns=I32)
    with f.when(f.parameters[1] > 0):
        f.give(1)
    assert_refused(f, "function 'sample': it has a result, so every path must end in a return")
    with f.otherwise():
        f.give(0)
    verify_function(f)


def test_a_return_in_a_counted_loop_may_never_run():
    f = new_function(returns=I32)
    with f.loop(0, f.parameters[1]):
        f.give(1)
    assert_refused(f, "every path must end in a return")


def test_an_endless_loop_needs_a_return_only_if_it_is_left():
    f = new_function(returns=I32)
    with f.forever():
        with f.forever():
            f.leave_if(f.parameters[1] > 0)
        verify_function(f)
        f.leave_if(f.parameters[1] > 0)
    assert_refused(f, "every path must end in a return")


@pytest.mark.parametrize("is_repeated", [False, True])
def test_denormals_are_flushed_once_and_on_every_path(is_repeated):
    f = new_function()
    if is_repeated:
        f.effect("flush_denormals")
        verify_function(f)
        f.effect("flush_denormals")
    else:
        with f.when(f.parameters[1] > 0):
            f.effect("flush_denormals")
    assert_refused(f, "it may appear only once, and outside every block")


def test_a_grid_function_takes_only_whole_words():
    f = new_function("gpu")
    f.parameters = [Value(f, POINTER), Value(f, I32)]
    assert_refused(f, "function 'kernel': its parameters must be pointers or i64")


def test_the_tests_verify_what_the_back_end_is_given_and_what_that_calls():
    modules = Modules(TARGETS["x86-64"])
    for function in (launch(), worker_routine()):
        modules.add(function)
    caller = new_function()
    caller.call(CALLEE, *caller.parameters)  # which has no return
    with pytest.raises(MalformedFunction, match="function 'callee'"):
        modules.add(caller)
