"""Runs PTX on the CPU, as NVIDIA's PTX ISA manual defines it, and refuses what it leaves undefined.

`parser` splits the text into kernels and variables. `decoder` turns each kernel into an array of
the operations that `instructions` tabulates. `native` builds the C interpreter (`machine.c` and
its headers) from that same table, and `module` launches it.
"""

from .module import Fault, Module
from .native import available
from .parser import Unsupported

__all__ = ["Fault", "Module", "Unsupported", "available"]
