"""The auto-tuner."""
