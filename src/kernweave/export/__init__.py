"""Writing a model in another system's format."""
