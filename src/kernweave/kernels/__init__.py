"""Kernel generators, written over a small loop IR with explicit vectors."""
