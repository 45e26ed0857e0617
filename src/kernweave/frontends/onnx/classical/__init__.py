"""Classical machine learning: `ai.onnx.ml`, and the other operators that its converters write."""
