"""The names that AKG's keys and attrs are made of."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

_OPS = {
    (1, 1): """Abs BroadcastTo CImag CReal Cast Cos ElemAny EquivFormat Erf Exp Floor IsInf IsNan
        Log LogicalNot Neg PadAkg Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Reshape Rsqrt
        Sin Sqrt StridedSlice Tanh Tile TransData Transpose UnPadAkg ZerosLike""",
    (2, 2): """Add Assign Complex Conv2D Equal Gather Greater GreaterEqual Less LessEqual LogicalAnd
        LogicalOr Maximum Minimum Mul NotEqual Pow RealDiv Sub TensorAdd""",
    (2, 3): "BatchMatMul MatMul",
    (3, 3): "InplaceAssign OneHot Select",
    (0, None): "AddN Concat Custom",
}
# The fewest and most operands of each op. Constants among them leave no trace in a key.
OPERANDS: dict[str, tuple[int, int | None]] = {
    name: counts for counts, names in _OPS.items() for name in names.split()
}
# A key shows only the first tensor of a group of operands.
GROUPED = frozenset({"AddN", "Concat"})
SOMETIMES_GROUPED = frozenset({"Add", "Complex", "TensorAdd"})

DTYPES = frozenset(
    {"bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)

_SWITCHES = """enable_atomic_add enable_auto_fuse enable_auto_inline enable_cover_protect_optimize
    enable_double_buffer enable_invariant_hoist enable_post_poly_loop_partition
    enable_pre_poly_loop_partition enable_rewrite_scalar_compute enable_tile_c0
    enable_to_three_address enable_variable_mask merge_outer_loop_for_multicore
    multicore_loop_switch_hoist pragma_allow_tail_tiling pragma_analyze_reuse_buffer
    pragma_enable_matmul pragma_enable_tensor_core pragma_set_all_coincident pragma_speedup_tiling
    use_shared_memory"""
SWITCHES = frozenset(_SWITCHES.split())  # true, false or a number
ATTRS = SWITCHES | {"bind_block", "bind_thread", "dim", "vector_load_type"}


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name of which `name` is probably a misspelling, or None."""
    folded = {other.lower(): other for other in known}
    matches = get_close_matches(name.lower(), folded, n=1, cutoff=0.65)
    return folded[matches[0]] if matches else None
