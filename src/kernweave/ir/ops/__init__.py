"""The primitive ops, with one file for each family.

Each file ends in `OPS`, a list of `Op` records. `ir/registry.py` collects those lists from every
file in this folder, so a new file needs no mention elsewhere.
"""
