"""Writes the file that `SessionOptions.optimized_model_filepath` names.

Kernweave's optimised graph is not ONNX. So the file holds the model as the session read it, with
its functions inlined and the options' weights and sizes in place, and any engine can run it.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from kernweave.frontends.onnx.reader import OnnxFile
from kernweave.onnxruntime_api.options_probe import config_entry
from kernweave.onnxruntime_api.refused import refuse
from kernweave.support.output_files import atomic_write

_DATA_NAME = "session.optimized_model_external_initializers_file_name"


def save_model(file: OnnxFile, options: Any) -> None:
    """Writes the model, and any external data into one file beside it. It changes `file`."""
    path = Path(options.optimized_model_filepath)
    if (config_entry(options, "session.save_model_format") or path.suffix[1:].upper()) == "ORT":
        refuse(f"writing {path} in the ORT format", "; `kernweave compile` writes an artifact")
    if extents := file.external_extents():
        location = config_entry(options, _DATA_NAME) or f"{path.name}.data"
        with atomic_write(path.parent / location) as data:
            for stored, extent in extents:
                fields = {"location": location, "offset": data.tell(), "length": extent.size}
                data.write(stored.read(extent.offset, extent.size).data)
                del extent.tensor.external_data[:]
                for key, value in fields.items():
                    extent.tensor.external_data.add(key=key, value=str(value))
    with atomic_write(path) as model:
        model.write(file.proto.SerializeToString())
