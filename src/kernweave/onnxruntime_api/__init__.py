"""The parts of ONNX Runtime's Python interface that `InferenceSession` builds on."""
