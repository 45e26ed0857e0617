"""ONNX Runtime's tools for transformers if it is installed, and else only `io_binding_helper`."""

import sys

from kernweave.onnxruntime_api import installed

_folders = installed.folders("transformers")
__path__[:0] = _folders
sys.path += _folders  # Those tools import each other by their bare names.
