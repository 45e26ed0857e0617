"""Writes the file that `SessionOptions.optimized_model_filepath` names.

Kernweave's optimised graph is not ONNX. So the file holds the model as the session read it, with
its functions inlined and the options' weights and sizes in place, and any engine can run it.

Tools such as `quant_pre_process` use the option to have ONNX Runtime rewrite a file, and their next
step relies on those rewrites. For them ONNX Runtime optimises the file, if it is installed.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.onnxruntime_api import installed
from kernweave.onnxruntime_api.enums import GraphOptimizationLevel
from kernweave.onnxruntime_api.options_reading import config_entry
from kernweave.onnxruntime_api.refused import refuse
from kernweave.support.output_files import atomic_write

_DATA_NAME = "session.optimized_model_external_initializers_file_name"
# The higher levels give a file for this processor alone, which a program saves only to load again.
_PORTABLE_LEVELS = (
    GraphOptimizationLevel.ORT_ENABLE_BASIC,
    GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
)
# This runs in a process of its own, where `onnxruntime` is the real one.
_OPTIMISE = """
import json, sys
sys.path[:], source, target, level, entries, disabled = json.load(sys.stdin)
import onnxruntime
options = onnxruntime.SessionOptions()
options.optimized_model_filepath = target
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(level)
for key, value in entries.items():
    options.add_session_config_entry(key, value)
providers = ["CPUExecutionProvider"]
onnxruntime.InferenceSession(source, options, providers, disabled_optimizers=disabled)
"""


def _data_name(options: Any) -> str:
    return (
        config_entry(options, _DATA_NAME) or f"{Path(options.optimized_model_filepath).name}.data"
    )


def save_model(file: OnnxFile, options: Any) -> None:
    """Writes the model, and any external data into one file beside it. It changes `file`."""
    path = Path(options.optimized_model_filepath)
    if (config_entry(options, "session.save_model_format") or path.suffix[1:].upper()) == "ORT":
        refuse(f"writing {path} in the ORT format", "; `kernweave compile` writes an artifact")
    if extents := file.external_extents():
        location = _data_name(options)
        with atomic_write(path.parent / location) as data:
            for stored, extent in extents:
                fields = {"location": location, "offset": data.tell(), "length": extent.size}
                data.write(stored.read(extent.offset, extent.size).data)
                del extent.tensor.external_data[:]
                for key, value in fields.items():
                    extent.tensor.external_data.add(key=key, value=str(value))
    with atomic_write(path) as model:
        model.write(file.serialised())


def optimise_saved(options: Any, disabled: Iterable[str]) -> None:
    """Has ONNX Runtime optimise the saved model, if the options' level is a portable one."""
    level, path = int(options.graph_optimization_level), Path(options.optimized_model_filepath)
    if level not in map(int, _PORTABLE_LEVELS) or not installed.folders():
        return
    entries = dict(getattr(options, "_entries", {}))
    entries.pop("session.model_external_initializers_file_folder_path", None)
    if (path.parent / _data_name(options)).exists():
        entries[_DATA_NAME] = _data_name(options)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        search_path, target = (
            installed.without_stand_in(map(str, sys.path)),
            Path(scratch, path.name),
        )
        job = json.dumps([search_path, str(path), str(target), level, entries, list(disabled)])
        command = [sys.executable, "-P", "-c", _OPTIMISE]
        done = subprocess.run(command, input=job.encode(), capture_output=True, check=False)
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            warnings.warn(f"{path} is saved without optimisation: {reason}", stacklevel=3)
            return
        for written in [x for x in Path(scratch).rglob("*") if x.is_file()]:
            written.replace(path.parent / written.relative_to(scratch))
