"""MindSpore AKG kernel descriptions."""
