"""Exports a model as an object file, a header and weights, for programs that have no Python."""
