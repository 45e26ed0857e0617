"""The benchmark set, and the command that races it: `python -m benchmarks`."""
