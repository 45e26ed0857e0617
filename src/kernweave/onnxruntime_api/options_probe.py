"""Reads ONNX Runtime's own options objects.

They take weights and adapters, but have no method that gives them back. So ONNX Runtime is handed a
probe: a model with no nodes, whose outputs are stand-ins for the real model's weights. An output
that comes back changed has been replaced by the options. None of the real model runs there.
"""

from __future__ import annotations

import ctypes
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import onnx
from onnx import helper

from kernweave.frontends.onnx.reader import Extent, OnnxFile, dtype_of, from_raw
from kernweave.onnxruntime_api import installed
from kernweave.onnxruntime_api.options_reading import config_entry
from kernweave.support.errors import (
    KernweaveError,
    ModelError,
    UnsupportedError,
    one_line,
)

_STAND_IN_SHAPE = [0, 0x4B57]  # It has no elements, and no real weight is likely to have it.
# A probe must write no file in the real model's name, and print nothing.
_QUIET = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
# These entries would make a probe fail or write a file. Each is listed with its harmless value.
_QUIET_ENTRIES = {
    "ep.context_enable": "0",
    "session.disable_cpu_ep_fallback": "0",
    "session.collect_node_memory_stats_to_file": "",
}
_changing_options = threading.Lock()


def array_of(name: str, value: Any) -> np.ndarray:
    """Copies an `OrtValue` to an array. Its own `numpy` method refuses types that NumPy lacks."""
    if not value.is_tensor() or value.device_name() != "cpu":
        raise UnsupportedError(f"the initializer {name!r} is not a tensor on the CPU")
    raw = np.empty(value.tensor_size_in_bytes(), np.uint8)
    if raw.size:
        ctypes.memmove(raw.ctypes.data, value.data_ptr(), raw.size)
    return from_raw(raw, dtype_of(value.element_type()), value.shape())


@contextmanager
def _quietened(options: Any) -> Iterator[None]:
    """Changes the options for the length of a probe, since they cannot be copied."""
    with _changing_options, warnings.catch_warnings(action="ignore"):
        previous = {name: getattr(options, name) for name in _QUIET}
        entries = {
            key: text
            for key, harmless in _QUIET_ENTRIES.items()
            if (text := config_entry(options, key)) not in ("", harmless)
        }
        try:
            for name, value in _QUIET.items():
                setattr(options, name, value)
            for key in entries:
                options.add_session_config_entry(key, _QUIET_ENTRIES[key])
            yield
        finally:
            for key, text in entries.items():
                options.add_session_config_entry(key, text)
            for name, value in previous.items():
                setattr(options, name, value)


def _model_of(tensors: Iterable[onnx.TensorProto]) -> bytes:
    """Builds a probe. Each tensor is also an input, so that ONNX Runtime cannot fold it away."""
    stored = list(tensors)
    ports = [helper.make_tensor_value_info(x.name, x.data_type, None) for x in stored]
    graph = helper.make_graph([], "probe", ports, ports, stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return bytes(model.SerializeToString())


def _real() -> Any:
    """Returns the real ONNX Runtime, which one of its objects shows to have been imported."""
    return installed.imported()


def _session(model: bytes | Path, options: Any) -> Any:
    with _quietened(options):
        providers = ["CPUExecutionProvider"]
        return _real().InferenceSession(model, options, providers, enable_fallback=False)


def _stand_in(name: str) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, data_type=onnx.TensorProto.FLOAT, dims=_STAND_IN_SHAPE)


def _outputs(model: bytes | Path, options: Any, names: list[str]) -> dict[str, np.ndarray]:
    """Runs a probe, and returns the outputs that are no longer stand-ins."""
    values = _session(model, options).run_with_ort_values(names, {})
    return {
        name: array_of(name, value)
        for name, value in zip(names, values, strict=True)
        if value.shape() != _STAND_IN_SHAPE
    }


def _with_data_files(
    options: Any, names: list[str], external: Mapping[str, onnx.TensorProto], first_byte: int
) -> dict[str, np.ndarray]:
    """Probes with the external tensors as declared, over sparse files that stand in for theirs."""
    with tempfile.TemporaryDirectory() as scratch:
        tensors = {name: _stand_in(name) for name in names}
        for name, tensor in external.items():
            tensors[name].CopyFrom(tensor)
            tensors[name].name, extent = name, Extent.of(tensor)
            location = PurePath(extent.location)
            if location.is_absolute() or ".." in location.parts:
                raise ModelError(f"tensor {name!r}: {extent.location!r} is outside its folder")
            (path := Path(scratch, location)).parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            with path.open("r+b") as file:
                file.truncate(max(path.stat().st_size, extent.offset + extent.size))
                file.seek(extent.offset)
                file.write(bytes([first_byte]))
        (model := Path(scratch, "kernweave-probe.onnx")).write_bytes(_model_of(tensors.values()))
        return _outputs(model, options, names)


def _holds_external_data(options: Any, external: Mapping[str, onnx.TensorProto]) -> bool:
    """Whether the options hold external initializers or data files.

    ONNX Runtime shows this by refusing a model that such data does not fit.
    """
    if not external:
        return False
    # One element, in a file that is there but that no options can name.
    with tempfile.TemporaryDirectory() as scratch:
        tensor = onnx.numpy_helper.from_array(np.zeros(1, np.uint8), Path(scratch).name)
        onnx.external_data_helper.set_external_data(tensor, tensor.name)
        Path(scratch, tensor.name).write_bytes(tensor.raw_data)
        tensor.ClearField("raw_data")
        (model := Path(scratch, "probe.onnx")).write_bytes(_model_of([tensor]))
        try:
            _session(model, options)
        except Exception:  # ONNX Runtime's errors share no other base class.
            return True
    return False


def replaced_weights(options: Any, file: OnnxFile) -> dict[str, np.ndarray]:
    """Returns the values that ONNX Runtime's `SessionOptions` give to a model's weights."""
    names, external = sorted(file.weight_names), file.external_tensors()
    if not names:
        return {}
    try:
        if not _holds_external_data(options, external):
            return _outputs(_model_of(map(_stand_in, names)), options, names)
        # A value that does not follow the stand-in files has come from the options.
        first, second = (_with_data_files(options, names, external, byte) for byte in (0, 1))
    except KernweaveError:
        raise
    except Exception as error:
        reason = one_line(error)
        raise UnsupportedError(
            f"{file.source.label}: cannot take the initializers of these SessionOptions: {reason}"
        ) from None
    return {name: x for name, x in first.items() if x.tobytes() == second[name].tobytes()}


@cache
def _empty_session() -> Any:
    options = _real().SessionOptions()
    options.intra_op_num_threads = 1
    return _session(_model_of([_stand_in("kernweave-probe")]), options)


def has_adapter(options: Any) -> bool:
    """Whether ONNX Runtime's `RunOptions` have an active adapter, or else `terminate` set."""
    session = _empty_session()
    try:
        session.run(None, {}, options)  # An adapter feeds inputs that this lacks.
    except Exception:
        return True
    return False
