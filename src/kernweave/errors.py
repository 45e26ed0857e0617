"""The errors a user can cause. Anything else that escapes is a fault of Kernweave."""


class KernweaveError(Exception):
    """Base of every error a user can cause."""


class ModelError(KernweaveError):
    """The model cannot be read, or breaks the rules of its own format."""


class UnsupportedError(KernweaveError):
    """The model or option is valid, but Kernweave cannot compile it."""


class InputError(KernweaveError):
    """The arrays given to a call do not fit the model."""

    @classmethod
    def out_of_range(cls, where: str, index: int, size: int) -> "InputError":
        return cls(f"{where}: index {index} is out of range for an axis of size {size}")


class ArtifactError(KernweaveError):
    """A compiled model cannot be written, or cannot be loaded on this machine."""


class TableError(KernweaveError):
    """A tuning table cannot be read or written, or breaks the rules of its format."""


def check(condition: bool, message: str) -> None:
    if not condition:
        raise ModelError(message)
