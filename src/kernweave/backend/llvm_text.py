"""Prints one loop-IR function as an LLVM module."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kernweave.backend.byte_words import add_halves_text, dot_halves_text, look_up_text
from kernweave.backend.dots import dot_text, pinned
from kernweave.backend.hoisting import Hoisting
from kernweave.backend.line_writer import LineWriter
from kernweave.backend.llvm_values import (
    FLOAT_INTRINSICS,
    conversion,
    name,
    opcode,
    type_suffix,
    type_text,
    typed,
)
from kernweave.backend.matrices import MatrixText, matrix_text
from kernweave.loopir.function import BIT, Function, Instruction, Type, Value
from kernweave.machine.target import Target

SELF = "@SELF"  # stands for the function's name, which may be derived from this text
_FLUSH_BITS = 0x8040  # MXCSR: flush results to zero, and read denormal operands as zero
_AVX512_PLAIN = ("i16 -1", "i32 4")  # all lanes, in the current rounding mode
_ATOMIC_OPCODES = {"add": "add", "swap": "xchg"}


class Printer(LineWriter):
    """Prints the instructions of one function, with a method `_print_OP` for each `OP`.

    A method takes the instruction and its operands. It returns the last line of its text, to which
    `block` adds the name of the result, and it appends any earlier lines itself.
    """

    def __init__(
        self, target: Target, symbol_of: Callable[[Function], str], hoists: bool = False
    ) -> None:
        super().__init__(target)
        self.symbol_of = symbol_of
        self.masks_are_cheap = "avx512bw" in target.features
        self.on_return: list[str] = []  # the lines that run before each return
        self.exits: list[str] = []  # the label after each enclosing loop
        self._ahead: list[list[str]] = []  # the lines before each enclosing loop
        self._hoisting = Hoisting() if hoists else None
        self._handlers: dict[str, Callable[..., str | None]] = {}

    def block(self, instructions: list[Instruction]) -> None:
        handlers, hoisting = self._handlers, self._hoisting
        lines, depth = self.lines, len(self._ahead)
        for item in instructions:
            if (handler := handlers.get(item.op)) is None:
                handler = handlers[item.op] = getattr(self, f"_print_{item.op}", self._arithmetic)
            result = item.result
            if hoisting and result is not None and (place := hoisting.place(item, depth)) < depth:
                self.lines = self._ahead[place]
            if text := handler(item, *item.operands):
                self.lines.append(text if result is None else f"%v{result.number} = {text}")
            self.lines = lines

    def _arithmetic(self, item: Instruction, first: Value, *others: Value) -> str:
        if item.op in FLOAT_INTRINSICS:
            intrinsic = f"llvm.{FLOAT_INTRINSICS[item.op]}.{type_suffix(first.type)}"
            return self.extern(intrinsic, first.type, *map(typed, item.operands))
        return f"{opcode(item.op, first.type)} {', '.join([typed(first), *map(name, others)])}"

    def _print_select(self, item: Instruction, *operands: Value) -> str:
        return f"select {', '.join(map(typed, operands))}"

    def _print_convert(self, item: Instruction, x: Value) -> str:
        assert item.result is not None
        wanted = type_text(item.result.type)
        text = f"{conversion(x.type, item.result.type)} {typed(x)} to {wanted}"
        # An out-of-range float must become some integer, never LLVM's poison.
        return f"freeze {wanted} {self.temporary(text)}" if text.startswith("fpto") else text

    def _print_bitcast(self, item: Instruction, x: Value) -> str:
        assert item.result is not None
        return f"bitcast {typed(x)} to {type_text(item.result.type)}"

    def _print_splat(self, item: Instruction, x: Value) -> str:
        assert item.result is not None
        vector, lanes = type_text(item.result.type), item.result.type.lanes
        first = self.temporary(f"insertelement {vector} poison, {typed(x)}, i32 0")
        return f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"

    def _print_shuffle(self, item: Instruction, first: Value, second: Value) -> str:
        return self.picked(first.type, name(first), item.detail, name(second))

    def _print_opaque(self, item: Instruction, x: Value) -> str:
        return f'call i64 asm "", "=r,0"({typed(x)}) nounwind willreturn memory(none)'

    def _print_any(self, item: Instruction, mask: Value) -> str:
        return self.extern(f"llvm.vector.reduce.or.{type_suffix(mask.type)}", BIT, typed(mask))

    def _print_dot(self, item: Instruction, sums: Value, *words: Value) -> str:
        return dot_text(self, item.detail, sums, words)

    def _print_pinned(self, item: Instruction, x: Value) -> str:
        """Gives the vector itself. LLVM computes pinned vectors in the order of the code."""
        return pinned(self, x.type, name(x))

    def _print_dot_halves(self, item: Instruction, *words: Value) -> str:
        """x86 only: multiplies unsigned by signed bytes, and adds each pair of products in 16 bits.

        That sum saturates.
        """
        return dot_halves_text(self, *words)

    def _print_add_halves(self, item: Instruction, x: Value) -> str:
        """x86 only: adds the two signed halves of each word."""
        return add_halves_text(self, x)

    def _print_look_up(self, item: Instruction, x: Value) -> str:
        """Replaces each byte, which is below 16, with that entry of the detail."""
        return look_up_text(self, item.detail, x)

    def _matrices(self, item: Instruction) -> MatrixText:
        return matrix_text(self, self.symbol_of, item.detail.kernel)

    def _print_matrix_granted(self, item: Instruction) -> str:
        return self._matrices(item).granted()

    def _print_matrix_begin(self, item: Instruction) -> str | None:
        return self._matrices(item).begin(item.detail)

    def _print_matrix_end(self, item: Instruction) -> str | None:
        return self._matrices(item).end()

    def _print_matrix_zero(self, item: Instruction) -> str:
        return self._matrices(item).zero(item.detail)

    def _print_matrix_load(self, item: Instruction, address: Value) -> str:
        return self._matrices(item).load(item.detail, address)

    def _print_matrix_store(self, item: Instruction, address: Value) -> str:
        return self._matrices(item).store(item.detail, address)

    def _print_matrix_dot(self, item: Instruction) -> str:
        return self._matrices(item).dot(item.detail)

    def _print_fraction(self, item: Instruction, x: Value) -> str:
        """AVX-512 only: computes x - floor(x)."""
        arguments = (typed(x), "i32 9", typed(x), *_AVX512_PLAIN)  # 9: round down, and do not trap
        return self.extern("llvm.x86.avx512.mask.reduce.ps.512", x.type, *arguments)

    def _print_scale(self, item: Instruction, x: Value, power: Value) -> str:
        """AVX-512 only: computes x * 2**floor(power)."""
        arguments = (typed(x), typed(power), typed(x), *_AVX512_PLAIN)
        return self.extern("llvm.x86.avx512.mask.scalef.ps.512", x.type, *arguments)

    def _print_offset(self, item: Instruction, base: Value, steps: Value) -> str:
        return f"getelementptr {type_text(item.detail)}, {typed(base)}, {typed(steps)}"

    def _print_local(self, item: Instruction) -> str:
        return f"alloca {type_text(item.detail[0])}, i64 {item.detail[1]}"

    def _print_static_word(self, item: Instruction) -> str:
        """Gives the address of an int64 that starts as 0, and lasts as long as the code."""
        label = self.label()
        self.declarations[f"@{label} = private global i64 0, align 8"] = None
        return f"getelementptr i8, ptr @{label}, i64 0"

    def _string(self, text: str) -> str:
        """Defines a C string and returns its symbol.

        Every byte is escaped, since the text may come from a model.
        """
        data, symbol = text.encode(errors="backslashreplace") + b"\0", f"@{self.label()}"
        escaped = "".join(f"\\{byte:02X}" for byte in data)
        definition = f'{symbol} = private unnamed_addr constant [{len(data)} x i8] c"{escaped}"'
        self.declarations[definition] = None
        return symbol

    def _print_text(self, item: Instruction) -> str:
        return f"getelementptr i8, ptr {self._string(item.detail)}, i64 0"

    def _print_table(self, item: Instruction) -> str:
        entries = []
        for entry in item.detail:
            if isinstance(entry, Function):
                self.extern(self.symbol_of(entry), entry.returns, *map(typed, entry.parameters))
                entry = f"ptrtoint (ptr @{self.symbol_of(entry)} to i64)"
            elif isinstance(entry, str):
                entry = f"ptrtoint (ptr {self._string(entry)} to i64)"
            entries.append(f"i64 {int(entry) if isinstance(entry, int) else entry}")
        label = self.label()
        self.declarations[
            f"@{label} = private constant [{len(entries)} x i64] [{', '.join(entries)}]"
        ] = None
        return f"getelementptr i8, ptr @{label}, i64 0"

    @staticmethod
    def _masked(type: Type, address: Value, mask: Value | None) -> tuple[str, str, str]:
        """Returns a masked intrinsic's suffix, its address argument and its mask argument."""
        lanes = typed(mask) if mask is not None else f"<{type.lanes} x i1> splat (i1 true)"
        pointer = f"{type_text(address.type)} align {max(type.bits // 8, 1)} {name(address)}"
        return f"{type_suffix(type)}.{type_suffix(address.type)}", pointer, lanes

    def _shortened_lanes(self, address: Value, mask: Value | None) -> int:
        """Returns the lanes of a plain access that can replace this masked one, or else 0.

        That needs a constant mask, and pays only on processors whose masks are slow.
        """
        if mask is None or address.type.lanes > 1 or self.masks_are_cheap:
            return 0
        return sum(mask.constant) if isinstance(mask.constant, tuple) else 0

    def _alignment(self, type: Type, address: Value) -> int:
        return max(type.bits // 8, 1)

    def _load_whole(self, type: Type, address: Value) -> str:
        return f"load {type_text(type)}, {typed(address)}, align {self._alignment(type, address)}"

    def _print_load(self, item: Instruction, address: Value, mask: Value | None = None) -> str:
        assert item.result is not None
        type = item.result.type
        count = self._shortened_lanes(address, mask)
        if count == 1:  # LLVM's optimiser aborts on a load of a one-element vector
            first = self.temporary(self._load_whole(type.of(1), address))
            zeros = f"{type_text(type)} zeroinitializer"
            return f"insertelement {zeros}, {type_text(type.of(1))} {first}, i32 0"
        if count:
            part = self.temporary(self._load_whole(type.of(count), address))
            picks = [min(lane, count) for lane in range(type.lanes)]
            return self.picked(type.of(count), part, picks)
        if mask is None and address.type.lanes == 1:
            return self._load_whole(type, address)
        suffix, pointer, lanes = self._masked(type, address, mask)
        kind = "load" if address.type.lanes == 1 else "gather"
        zeros = f"{type_text(type)} zeroinitializer"
        return self.extern(f"llvm.masked.{kind}.{suffix}", type, pointer, lanes, zeros)

    def _print_store(
        self, item: Instruction, address: Value, x: Value, mask: Value | None = None
    ) -> str:
        if count := self._shortened_lanes(address, mask):
            part = self.temporary(self.picked(x.type, name(x), range(count)))
            short = type_text(x.type.of(count))
            return f"store {short} {part}, {typed(address)}, align {x.type.bits // 8}"
        if mask is None and address.type.lanes == 1:
            return f"store {typed(x)}, {typed(address)}, align {self._alignment(x.type, address)}"
        suffix, pointer, lanes = self._masked(x.type, address, mask)
        kind = "store" if address.type.lanes == 1 else "scatter"
        return self.extern(f"llvm.masked.{kind}.{suffix}", None, typed(x), pointer, lanes)

    def _print_stream(self, item: Instruction, address: Value, x: Value) -> str:
        self.declarations["!0 = !{i32 1}"] = None
        alignment = x.type.bits * x.type.lanes // 8
        return f"store {typed(x)}, {typed(address)}, align {alignment}, !nontemporal !0"

    def _print_prefetch(self, item: Instruction, address: Value) -> str:
        locality = f"i32 {4 - item.detail}"
        return self.extern("llvm.prefetch.p0", None, typed(address), "i32 0", locality, "i32 1")

    def _print_claim(self, item: Instruction, address: Value) -> str:
        return self.extern("llvm.prefetch.p0", None, typed(address), "i32 1", "i32 3", "i32 1")

    def _print_atomic(self, item: Instruction, address: Value, *operands: Value) -> str:
        arguments = ", ".join(map(typed, (address, *operands)))
        if item.detail == "load":
            return f"load atomic i64, {arguments} seq_cst, align 8"
        if item.detail == "compare_swap":
            pair = self.temporary(f"cmpxchg {arguments} seq_cst seq_cst")
            return f"extractvalue {{i64, i1}} {pair}, 0"
        return f"atomicrmw {_ATOMIC_OPCODES[item.detail]} {arguments} seq_cst"

    def _print_call(self, item: Instruction, *arguments: Value) -> str:
        callee, returns = item.detail, None if item.result is None else item.result.type
        if isinstance(callee, Value):
            return f"call {type_text(returns)} {name(callee)}({', '.join(map(typed, arguments))})"
        symbol = self.symbol_of(callee) if isinstance(callee, Function) else callee
        return self.extern(symbol, returns, *map(typed, arguments))

    def _print_pause(self, item: Instruction) -> str:
        if self.x86:
            return self.extern("llvm.x86.sse2.pause", None)
        return self.extern("llvm.aarch64.isb", None, "i32 15")

    def _print_cpuid(self, item: Instruction) -> str:
        """x86 only: asks CPUID. The detail is a leaf, a subleaf and one of eax to edx."""
        leaf, subleaf, register = item.detail
        four, constraints = "{i32, i32, i32, i32}", "={ax},={bx},={cx},={dx},{ax},{cx}"
        answer = self.temporary(
            f'call {four} asm "cpuid", "{constraints}"(i32 {leaf}, i32 {subleaf})'
        )
        return f"extractvalue {four} {answer}, {register}"

    def _print_saved_registers(self, item: Instruction) -> str:
        """x86 only: reads XCR0, which says what kinds of register the operating system saves.

        The instruction traps unless CPUID reports OSXSAVE.
        """
        return 'call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)'

    def _print_flush_denormals(self, item: Instruction) -> None:
        """Treats denormals as zero until the function returns. Only x86 is slow on them."""
        if self.x86:
            self.variables += ["%old_mode = alloca i32", "%new_mode = alloca i32"]
            self.lines.append(self.extern("llvm.x86.sse.stmxcsr", None, "ptr %old_mode"))
            flushing = self.temporary(
                f"or i32 {self.temporary('load i32, ptr %old_mode')}, {_FLUSH_BITS}"
            )
            self.lines.append(f"store i32 {flushing}, ptr %new_mode")
            self.lines.append(self.extern("llvm.x86.sse.ldmxcsr", None, "ptr %new_mode"))
            self.on_return.append(self.extern("llvm.x86.sse.ldmxcsr", None, "ptr %old_mode"))

    def _print_block(self, item: Instruction) -> None:
        self.block(item.body)

    def _print_when(self, item: Instruction, condition: Value) -> str:
        yes, no, after = self.label(), self.label(), self.label()
        self.lines.append(f"br {typed(condition)}, label %{yes}, label %{no}")
        for label, body in ((yes, item.body), (no, item.otherwise)):
            self.lines.append(f"{label}:")
            self.block(body)
            self.lines.append(f"br label %{after}")
        return f"{after}:"

    @contextmanager
    def _in_loop(self, after: str) -> Iterator[None]:
        """Collects a loop's lines apart, so that others can still be put ahead of them."""
        self.exits.append(after)
        self._ahead.append(self.lines)
        self.lines = []
        yield
        self._ahead[-1] += self.lines
        self.lines = self._ahead.pop()
        self.exits.pop()

    def _print_loop(self, item: Instruction, start: Value, stop: Value) -> None:
        assert item.result is not None
        before, body, latch, after = (self.label() for _ in range(4))
        counter = name(item.result)
        with self._in_loop(after):
            self.lines.append(f"br label %{before}\n{before}:")
            entered = self.temporary(f"icmp slt {typed(start)}, {name(stop)}")
            self.lines.append(f"br i1 {entered}, label %{body}, label %{after}\n{body}:")
            self.lines.append(
                f"{counter} = phi i64 [{name(start)}, %{before}], [{counter}n, %{latch}]"
            )
            self.block(item.body)
        self.lines.append(
            f"br label %{latch}\n{latch}:\n{counter}n = add nsw i64 {counter}, {item.detail}"
        )
        # The whole optimiser would make this test one of equality, which needs no counter.
        test = "ne" if item.detail == 1 and self._hoisting else "slt"
        again = self.temporary(f"icmp {test} i64 {counter}n, {name(stop)}")
        self.lines.append(f"br i1 {again}, label %{body}, label %{after}\n{after}:")

    def _print_forever(self, item: Instruction) -> str:
        body, after = self.label(), self.label()
        with self._in_loop(after):
            self.lines.append(f"br label %{body}\n{body}:")
            self.block(item.body)
        return f"br label %{body}\n{after}:"

    def _print_leave(self, item: Instruction) -> str:
        return f"br label %{self.exits[-1]}\n{self.label()}:"

    def _print_return(self, item: Instruction, *result: Value) -> str:
        returned = f"ret {typed(result[0])}" if result else "ret void"
        return "\n".join([*self.on_return, returned, f"{self.label()}:"])


def feature_list(target: Target) -> str:
    # A processor with AVX2 either has `prefetchw` or ignores it.
    implied = ["prfchw"] if "avx2" in target.features else []
    return ",".join(f"+{feature}" for feature in (*target.features, *implied))


def module_text(
    function: Function, target: Target, symbol_of: Callable[[Function], str], hoists: bool
) -> str:
    """Prints a function for a CPU, under the name `SELF`. `symbol_of` names each callee.

    `hoists` does the work on loops that LLVM's short list of passes lacks.
    """
    printer = Printer(target, symbol_of, hoists)
    printer.block(function.entry)
    printer.block(function.body)
    ending = [*printer.on_return, "ret void"] if function.returns is None else ["unreachable"]
    parameters = ", ".join(map(typed, function.parameters))
    bits = 32 * target.lanes
    # Each function names its own features, so that one object can hold code for several targets.
    attributes = (
        f'nounwind "no-builtins" "tune-cpu"="{target.tuning}" '
        f'"target-features"="{feature_list(target)}" '
        f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    )
    lines = [*printer.variables, *printer.lines, *ending]
    header = f"define {type_text(function.returns)} {SELF}({parameters}) {attributes} {{"
    return "\n".join([*printer.declarations, header, *lines, "}"])
