"""Runs the stages of a compile in order, for one set of options and through the cache."""
