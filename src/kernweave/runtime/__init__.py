"""The runtime: loads artifacts and calls them. It imports no compiler stage."""
