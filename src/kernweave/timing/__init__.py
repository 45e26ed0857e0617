"""Measures speed: races between engines, profiles of kernels and the peaks of the machine."""
