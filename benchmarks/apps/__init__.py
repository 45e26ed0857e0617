"""Published packages that use ONNX Runtime, as they are and under `kernweave exec`."""
