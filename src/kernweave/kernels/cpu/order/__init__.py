"""Sorting, top-k and non-maximum suppression."""
