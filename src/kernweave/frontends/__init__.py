"""Frontends: each reads one model format and builds a graph, and does nothing more."""
