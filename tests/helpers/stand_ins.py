"""Lets a test use micro-kernels that this machine lacks. Their portable stand-ins then run."""

from kernweave.machine.micro_kernels import MICRO_KERNELS
from kernweave.machine.target import Target

KERNELS = {kernel.name: kernel for kernel in MICRO_KERNELS}


def pretend_micro_kernels(monkeypatch, added, keep=lambda kernel: True):
    """Gives every target the named micro-kernels, and those of its own that `keep` accepts.

    The disk cache does not know of this, so compile with `checks.compile_afresh`.
    """
    own = Target.micro_kernels.fget

    def kernels(target):
        return [*filter(keep, own(target)), *map(KERNELS.get, added)]

    monkeypatch.setattr(Target, "micro_kernels", property(kernels))
