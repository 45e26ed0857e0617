"""The graph IR: nodes, the primitive ops, the builder and the interpreter."""
