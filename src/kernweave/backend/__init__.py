"""Turns the loop IR into object code or PTX through LLVM, and writes the artifact."""
