"""Tuning tables, in the JSON format of AKG, the kernel compiler of the MindSpore framework.

A table has three levels of keys: a kernel's computation, its shapes, and its dtypes. The object
under all three is a leaf. It holds AKG's settings (attrs), and the tuner's measurements.
docs/tables.md describes the format.
"""
