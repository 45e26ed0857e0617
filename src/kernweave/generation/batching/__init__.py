"""Continuous batching: many replies share each step of the model, and a cache of prefixes."""
