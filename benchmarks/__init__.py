"""The benchmark set, and the command that races it: `python -m benchmarks`."""

import os
from pathlib import Path

# Other projects' samples and kernels, which lie beside a clone and are no part of it.
SHARED = Path(__file__).resolve().parents[2] / "shared"

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or importing ONNX Runtime reports to its makers
