"""A sweep of small graphs, one for each form of an operator, against ONNX Runtime."""
