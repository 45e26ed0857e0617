"""The parts of ONNX Runtime's interface that Kernweave lacks. Using one raises an error."""

from __future__ import annotations

from typing import Any, NoReturn

from kernweave.onnxruntime_api import errors
from kernweave.onnxruntime_api.errors import failure


def refuse(what: str, advice: str = "") -> NoReturn:
    raise failure(errors.NotImplemented, f"Kernweave does not support {what}{advice}", RuntimeError)


def refuse_adapters(*arguments: Any) -> NoReturn:
    refuse("LoRA adapters (add_active_adapter)", "; feed the adapter's tensors as inputs")


def refuse_sparse(*arguments: Any) -> NoReturn:
    """Always raises `KernweaveError`: Kernweave has no sparse tensors."""
    refuse("sparse tensors", "; feed a dense array")


def register_execution_provider_library(name: str, path: str = "") -> NoReturn:
    refuse(f"provider libraries, such as {name!r}")


unregister_execution_provider_library = register_execution_provider_library


class LoraAdapter:
    __init__ = refuse_adapters


class AdapterFormat:
    __init__ = read_adapter = refuse_adapters


class SparseTensor:
    __init__ = sparse_coo_from_numpy = sparse_csr_from_numpy = refuse_sparse
