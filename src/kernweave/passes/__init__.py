"""Graph passes, and the grouping of nodes into kernels."""
