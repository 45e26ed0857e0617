"""Tuning tables, and the tuner that fills them."""
