"""Generates the loop IR for each group of nodes. The modules here serve both CPUs and GPUs."""
