"""Forests of decision trees: their checks, their tables, and the nodes that score rows."""
