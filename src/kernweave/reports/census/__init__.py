"""A census counts, phase by phase, the kernels that a program's workers run."""
