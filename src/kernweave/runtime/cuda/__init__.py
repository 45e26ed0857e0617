"""Runs artifacts on an NVIDIA GPU, through its driver alone."""
