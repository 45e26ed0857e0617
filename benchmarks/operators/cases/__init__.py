"""The cases, with a file for each family. A case builds its graph and returns the outputs."""

from benchmarks.operators.cases import (
    convolutions,
    elementwise,
    movement,
    products,
    reductions,
    resampling,
    small_calls,
)

FAMILIES = {
    "convolutions": convolutions.CASES,
    "products": products.CASES,
    "movement": movement.CASES,
    "resampling": resampling.CASES,
    "reductions": reductions.CASES,
    "elementwise": elementwise.CASES,
    "small_calls": small_calls.CASES,
}
CASES = {name: case for cases in FAMILIES.values() for name, case in cases.items()}
