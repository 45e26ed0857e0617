"""Operators that are built from the primitive ops, for all the frontends to share.

A lowering is a function that takes a `Builder`, always called `b`, and some nodes, and returns the
nodes of its result. It knows nothing of any model format. Nodes are numbered as they are made, so
reordering two builder calls can change the generated code.
"""
