"""Scaled number formats, built from the primitive ops."""
