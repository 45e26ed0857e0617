"""The loop IR in which kernels are written: its builder, its maths and its verifier."""
