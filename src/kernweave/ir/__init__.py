"""The graph IR: nodes, their meaning, and the builder that keeps graphs canonical."""
