"""The frontend for PyTorch programs, which it reads as FX graphs of ATen operators.

A program comes from `torch.export` (exported.py, or archive.py for a `.pt2` file) or from
`torch.compile` (boundary.py). Either way it becomes a `Program`, which importer.py converts.

A converter takes a `Site` (site.py) and then the operator's own arguments. To support a new
operator, add a converter to `CONVERTERS` in arithmetic.py, reductions.py, movement.py, indexing.py,
layers.py, selections.py or signals.py. complex_numbers.py has the forms for complex tensors, and
control.py the branches and loops. An operator with no converter, such as `rms_norm`, is first
decomposed by PyTorch into others; lowering.py chooses those decompositions.
"""

from kernweave.frontends.torch.release import check_release

check_release()  # before any module here imports PyTorch's internals
