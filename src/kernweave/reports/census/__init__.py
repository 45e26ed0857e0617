"""A census counts, phase by phase, the kernels that a program's cores or threads run."""
