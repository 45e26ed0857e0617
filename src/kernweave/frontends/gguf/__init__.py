"""Reads language models from GGUF, the file format of llama.cpp.

A file is presented as the checkpoint that llama.cpp's converter made it from: its metadata as a
config.json (architectures.py), and its tensors by their Hugging Face names (weights.py). The
decoder frontend builds the graph from those. Quantised tensors keep their blocks (tensor_types.py).
"""
