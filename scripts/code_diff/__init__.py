"""Dumps the code that Kernweave generates, and compares it with another commit's."""
