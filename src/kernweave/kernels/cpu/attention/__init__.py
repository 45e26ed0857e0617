"""Attention, with or without a KV cache, and the other kernels that mix tokens."""
