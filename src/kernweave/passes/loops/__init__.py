"""Rewrites loops before a graph is cut into segments. `pipeline.py` has the order of the steps."""
