"""Prints one GPU kernel as an LLVM module for NVPTX."""

from __future__ import annotations

from collections.abc import Sequence

from kernweave.backend.llvm_text import SELF, Printer
from kernweave.backend.llvm_values import name, type_text, typed
from kernweave.loopir.function import F32, I32, POINTER, Instruction, Type, Value
from kernweave.loopir.grid import WARP, WIDEST_ACCESS, GridFunction
from kernweave.machine.target import Target

_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
_TABLE = "%table"
_HALVES = {"float16": "<2 x half>", "bfloat16": "<2 x bfloat>"}


class _GridPrinter(Printer):
    """Adds the instructions of `loopir/grid.py` to those that the CPU's printer knows."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, lambda callee: callee.name)
        self._alignments: dict[Value, int] = {}

    def _nvvm(self, intrinsic: str, returns: str, *arguments: tuple[str, object]) -> str:
        """Declares an NVVM intrinsic and returns a call. Each argument is a type and a value."""
        types = ", ".join(type for type, _ in arguments)
        self.declarations[f"declare {returns} @llvm.nvvm.{intrinsic}({types})"] = None
        values = ", ".join(f"{type} {value}" for type, value in arguments)
        return f"call {returns} @llvm.nvvm.{intrinsic}({values})"

    def _in_space(self, space: str, address: Value) -> tuple[str, str]:
        return space, self.temporary(f"addrspacecast {typed(address)} to {space}")

    def _joined(self, type: Type, lanes: list[str]) -> str:
        """Returns the text that builds a vector from these scalars."""
        vector, scalar, text = type_text(type), type_text(type.of(1)), ""
        for number, lane in enumerate(lanes):
            so_far = self.temporary(text) if text else "poison"
            text = f"insertelement {vector} {so_far}, {scalar} {lane}, i32 {number}"
        return text

    def _call_for_vector(
        self, item: Instruction, intrinsic: str, *arguments: tuple[str, object]
    ) -> str:
        """Calls an intrinsic that returns a structure of four values, and makes them a vector."""
        assert item.result is not None
        returns = f"{{{', '.join([type_text(item.result.type.of(1))] * 4)}}}"
        found = self.temporary(self._nvvm(intrinsic, returns, *arguments))
        lanes = [self.temporary(f"extractvalue {returns} {found}, {n}") for n in range(4)]
        return self._joined(item.result.type, lanes)

    def _alignment(self, type: Type, address: Value) -> int:
        return self._alignments.get(address) or super()._alignment(type, address)

    def _print_aligned(self, item: Instruction, address: Value) -> str:
        assert item.result is not None
        self._alignments[item.result] = item.detail
        return f"getelementptr i8, {typed(address)}, i64 0"

    def _print_vector(self, item: Instruction, *lanes: Value) -> str:
        return self._joined(lanes[0].type.of(len(lanes)), list(map(name, lanes)))

    def read_table(self, parameters: Sequence[Value]) -> None:
        """Loads the parameters that are passed in a table in memory.

        No kernel writes to the table, so LLVM may move each load to where its value is used.
        """
        for number, x in enumerate(parameters):
            slot = self.temporary(f"getelementptr i64, {_GLOBAL} {_TABLE}, i64 {number}")
            type = _GLOBAL if x.type == POINTER else type_text(x.type)
            text = f"load {type}, {_GLOBAL} {slot}, align 8, !invariant.load !{{}}"
            if x.type == POINTER:
                text = f"addrspacecast {_GLOBAL} {self.temporary(text)} to ptr"
            self.lines.append(f"{name(x)} = {text}")

    def _print_special(self, item: Instruction) -> str:
        return self._nvvm(f"read.ptx.sreg.{item.detail}", "i32")

    def _print_shared_memory(self, item: Instruction) -> str:
        size = f"[0 x i8], align {WIDEST_ACCESS}"
        self.declarations[f"@shared = external addrspace(3) global {size}"] = None
        return f"addrspacecast {_SHARED} @shared to ptr"

    def _print_barrier(self, item: Instruction) -> str:
        return self._nvvm("barrier.cta.sync.aligned.all", "void", ("i32", 0))

    def _print_butterfly(self, item: Instruction, x: Value) -> str:
        every_lane, last_lane = -1, WARP - 1
        words = (("i32", word) for word in (every_lane, name(x), item.detail, last_lane))
        return self._nvvm("shfl.sync.bfly.i32", type_text(I32), *words)

    def _print_add_atomically(self, item: Instruction, address: Value, x: Value) -> str:
        self.temporary(f'atomicrmw fadd {typed(address)}, {typed(x)} syncscope("device") monotonic')
        return ""

    def _print_start_copy(
        self, item: Instruction, shared: Value, source: Value, read: Value
    ) -> str:
        cache = "cg" if item.detail == WIDEST_ACCESS else "ca"  # only whole vectors can skip L1
        ends = self._in_space(_SHARED, shared), self._in_space(_GLOBAL, source)
        intrinsic = f"cp.async.{cache}.shared.global.{item.detail}.s"
        return self._nvvm(intrinsic, "void", *ends, ("i32", name(read)))

    def _print_group_copies(self, item: Instruction) -> str:
        return self._nvvm("cp.async.commit.group", "void")

    def _print_await_copies(self, item: Instruction) -> str:
        return self._nvvm("cp.async.wait.group", "void", ("i32", item.detail))

    def _print_load_matrices(self, item: Instruction, row: Value) -> str:
        intrinsic = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * item.detail}.b16.p3"
        return self._call_for_vector(item, intrinsic, self._in_space(_SHARED, row))

    def _print_two_halves(self, item: Instruction, *pair: Value) -> str:
        halves, both = _HALVES[item.detail], self.temporary(self._print_vector(item, *pair))
        return (
            f"bitcast {halves} {self.temporary(f'fptrunc <2 x float> {both} to {halves}')} to i32"
        )

    def _print_mma(self, item: Instruction, *operands: Value) -> str:
        is_half = item.detail == "float16"
        arguments = [
            (_HALVES["float16"], self.temporary(f"bitcast {typed(x)} to {_HALVES['float16']}"))
            if is_half and x.type != F32
            else (type_text(x.type), name(x))
            for x in operands
        ]
        return self._call_for_vector(
            item, f"mma.m16n8k16.row.col.{'f32.f32' if is_half else 'bf16'}", *arguments
        )

    def _print_rough_exp2(self, item: Instruction, x: Value) -> str:
        """Computes 2**x to two units in the last place. Results below the normal range are 0."""
        return self._nvvm("ex2.approx.ftz.f32", "float", ("float", name(x)))


def kernel_text(function: GridFunction, target: Target) -> str:
    printer, passed = _GridPrinter(target), function.parameters[: function.table_start]
    printer.read_table(function.parameters[len(passed) :])
    printer.block(function.entry)
    printer.block(function.body)
    # Pointers that never alias let loads move ahead of stores, and use the read-only cache.
    pointer = "ptr" if function.has_aliases else "ptr noalias"
    parameters = ", ".join(
        f"{pointer} {name(x)}" if x.type == POINTER else typed(x) for x in passed
    )
    if function.table_start is not None:
        parameters += f", {_GLOBAL} {_TABLE}"
    # The assembler has no reason to spill registers if it knows the block's size, and that one
    # block on each multiprocessor is enough.
    block = ",".join(map(str, function.block))
    attributes = f'nounwind convergent "no-builtins" "nvvm.reqntid"="{block}" "nvvm.minctasm"="1"'
    header = f"define ptx_kernel void {SELF}({parameters}) {attributes} {{"
    return "\n".join([*printer.declarations, header, *printer.lines, "ret void", "}"])
