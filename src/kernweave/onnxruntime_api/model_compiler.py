"""ONNX Runtime's interface for compiling ahead of time, which here writes an artifact."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from kernweave.onnxruntime_api import errors
from kernweave.onnxruntime_api.enums import OrtCompileApiFlags
from kernweave.onnxruntime_api.errors import failure
from kernweave.onnxruntime_api.variants import open_variants
from kernweave.runtime.base import RuntimeModel


class ModelCompiler:
    """Compiles a model to an artifact, which `InferenceSession` opens whatever its name.

    An artifact is one file with the weights in it, so the arguments about their places are ignored.
    """

    def __init__(
        self,
        sess_options: Any,
        input_model_path_or_bytes: Any,
        embed_compiled_data_into_model: bool = False,
        external_initializers_file_path: Any = None,
        external_initializers_size_threshold: int = 1024,
        flags: int = OrtCompileApiFlags.NONE,
        graph_optimization_level: Any = None,
        get_initializer_location_func: Any = None,
    ) -> None:
        self._options, self._model, self._flags = sess_options, input_model_path_or_bytes, flags

    def _compiled(self) -> RuntimeModel:
        return open_variants(self._model, self._options).whole

    def compile_to_file(self, output_model_path: str | os.PathLike[str] | None = None) -> None:
        path = output_model_path
        if path is None:
            if not isinstance(self._model, str | os.PathLike):
                raise failure(errors.InvalidArgument, "a model from memory needs an output path")
            path = f"{os.path.splitext(self._model)[0]}_ctx.onnx"
        if self._flags & OrtCompileApiFlags.ERROR_IF_OUTPUT_FILE_EXISTS and os.path.exists(path):
            raise failure(errors.Fail, f"{os.fspath(path)} exists already")
        self._compiled().save(path)

    def compile_to_bytes(self) -> bytes:
        return self._compiled().whole_artifact.content().tobytes()

    def compile_to_stream(self, write_function: Callable[[bytes], object]) -> None:
        write_function(self.compile_to_bytes())
