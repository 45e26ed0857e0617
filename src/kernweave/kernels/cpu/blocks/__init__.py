"""The kernels of layers whose weights are quantised in blocks."""
