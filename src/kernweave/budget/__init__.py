"""Chooses a format for each layer, so that a model is fast and stays within an error budget."""
