"""Lets a test use micro-kernels that this machine lacks. Their portable stand-ins then run."""

from kernweave.machine.micro_kernels import MATRIX_KERNELS, MICRO_KERNELS
from kernweave.machine.target import Target

KERNELS = {kernel.name: kernel for kernel in (*MICRO_KERNELS, *MATRIX_KERNELS)}
# Each matrix engine's own micro-kernels, and those of the vectors that come with it.
ENGINES = {
    "amx": (["split", "tdpbf16ps", "tdpbusd"], ["vdpbf16ps", "vpdpbusd"]),
    "arm": (["bfmmla", "smmla"], ["bfdot", "sdot"]),
}


def pretend_micro_kernels(monkeypatch, added, keep=lambda kernel: True):
    """Gives every target the named micro-kernels, and those of its own that `keep` accepts.

    The disk cache does not know of this, so compile with `checks.compile_afresh`.
    """
    own = Target.micro_kernels.fget

    def kernels(target):
        return [*filter(keep, own(target)), *map(KERNELS.get, added)]

    monkeypatch.setattr(Target, "micro_kernels", property(kernels))


def pretend_engine(monkeypatch, name):
    """Gives every target one of the `ENGINES`, in the same way."""
    matrices, vectors = ENGINES[name]
    pretend_micro_kernels(monkeypatch, vectors, lambda x: x.dot < 4 and x.left.name != "bfloat16")
    monkeypatch.setattr(Target, "matrix_kernels", [*map(KERNELS.get, matrices)])
