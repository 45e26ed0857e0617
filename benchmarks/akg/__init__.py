"""AKG's fused kernels against torch.compile and NumPy: `python -m benchmarks.akg`."""
