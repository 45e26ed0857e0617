"""ONNX Runtime's Python interface around `InferenceSession`, and the way to put it in its place."""
