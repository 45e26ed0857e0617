"""Text generation: the caches, the state of a sequence, sampling and text."""
