"""The benchmark set, and the command that races it: `python -m benchmarks`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or importing ONNX Runtime reports to its makers
