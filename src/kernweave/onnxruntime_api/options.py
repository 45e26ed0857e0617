"""The options of an `InferenceSession`, and what they change in its model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from kernweave.frontends.onnx.reader import Extent, OnnxFile, dtype_of, from_raw
from kernweave.onnxruntime_api import options_probe
from kernweave.support.errors import InputError, ModelError, UnsupportedError

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# The other entries that change what a model computes, each with the one value that Kernweave runs.
_FIXED_ENTRIES = {"session.gqa_value_layout": "BNSH", "session.compile_only": "0"}


def _hidden() -> Any:
    """Returns a dataclass field for a dict that stays out of the constructor, repr and `==`."""
    return field(default_factory=dict, init=False, repr=False, compare=False)


@dataclass
class SessionOptions:
    """The options of an `InferenceSession`, as in ONNX Runtime's class of this name.

    Where ONNX Runtime takes an `OrtValue`, this class also takes a NumPy array. Values are copied
    when the session is made. ONNX Runtime's other attributes may be set too, but they change no
    result and are ignored.

    Args:
        intra_op_num_threads: How many threads share a call. 0 means the number of physical cores
            that this process may use. It can also be set as an attribute.
    """

    intra_op_num_threads: int = 0
    _initializers: dict[str, Any] = _hidden()
    _external_initializers: dict[str, Any] = _hidden()
    _data_files: dict[str, np.ndarray] = _hidden()
    _entries: dict[str, str] = _hidden()

    def add_initializer(self, name: str, value: Any) -> None:
        """Replace the model's weight of this name, if it has one.

        The value must have that weight's type and shape.

        Raises:
            KernweaveError: An initializer of this name has already been added.
        """
        if name in self._initializers:
            raise InputError(f"the initializer {name!r} has already been added")
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Give a value for each named weight that the model keeps as external data."""
        if len(names) != len(values):
            raise InputError(f"{len(names)} initializers are named, for {len(values)} values")
        self._external_initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Give the content of the model's external data files, which are then not opened.

        Args:
            names: Each file's name, as the model refers to it.
            buffers: Each file's content.
            lengths: Each file's length in bytes.
        """
        if not len(names) == len(buffers) == len(lengths):
            raise InputError("each data file needs one name, one buffer and one length")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._data_files[name] = np.frombuffer(buffer, np.uint8)[:length]

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set one of ONNX Runtime's config entries.

        `session.model_external_initializers_file_folder_path` names the folder of the external
        data. A session refuses `session.gqa_value_layout=BNHS` and `session.compile_only=1`, and
        ignores all other entries.
        """
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Return a config entry's value, or raise `KernweaveError` if it has not been set."""
        if key not in self._entries:
            raise InputError(f"the options have no entry {key!r}")
        return self._entries[key]

    def register_custom_ops_library(self, path: str) -> NoReturn:
        """Always raises `KernweaveError`: Kernweave cannot run custom operator libraries."""
        raise UnsupportedError(
            f"register_custom_ops_library: Kernweave cannot run the ops of {path}"
        )


def check_options(options: Any) -> None:
    """Refuses options of the wrong type, and entries that Kernweave cannot honour."""
    if not isinstance(options, SessionOptions) and not options_probe.is_onnxruntimes(options):
        raise InputError(f"sess_options must be a SessionOptions, not {type(options).__name__}")
    for key, supported in _FIXED_ENTRIES.items():
        if (value := options_probe.config_entry(options, key)) not in ("", supported):
            raise UnsupportedError(f"Kernweave does not support the session option {key}={value}")


def data_folder(options: Any) -> Path | None:
    """Returns the folder of the model's external data, if the options name one."""
    folder = options_probe.config_entry(options, _DATA_FOLDER)
    return Path(folder) if folder else None


def _as_array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray | np.generic):
        return np.array(value)
    if hasattr(value, "tensor_size_in_bytes"):
        return options_probe.array_of(name, value)
    raise InputError(f"the initializer {name!r} must be an array, not {type(value).__name__}")


def replaced_weights(options: Any, file: OnnxFile) -> dict[str, np.ndarray]:
    """Returns copies of the values that the options give to the model's weights, by name."""
    if not isinstance(options, SessionOptions):
        return options_probe.replaced_weights(options, file)
    external, values = file.external_tensors(), {}
    for name, tensor in external.items():
        extent = Extent.of(tensor)
        if (data := options._data_files.get(extent.location)) is not None:
            extent.check_within(data.size, extent.location)
            raw = data[extent.offset :][: extent.size].copy()
            values[name] = from_raw(raw, dtype_of(tensor.data_type), tensor.dims)
    if unknown := options._external_initializers.keys() - external.keys():
        raise ModelError(f"{file.source.label}: it has no external initializer {min(unknown)!r}")
    given = options._external_initializers | options._initializers
    return values | {
        name: _as_array(name, given[name]) for name in given.keys() & file.weight_names
    }
