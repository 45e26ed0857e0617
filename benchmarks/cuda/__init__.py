"""The CUDA back end against PyTorch on the same GPU: `python -m benchmarks.cuda`."""
