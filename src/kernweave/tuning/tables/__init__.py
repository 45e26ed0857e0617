"""Tuning tables, in the format of MindSpore AKG."""
