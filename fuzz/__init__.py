"""Feeds mutated files to each of the readers. `python -m fuzz --help` says how."""
