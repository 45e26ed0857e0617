"""PyTorch programs, read as graphs of ATen operators."""
