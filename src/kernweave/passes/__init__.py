"""Rewrites of the graph. `pipeline.py` lists them in order."""
