"""A model together with inputs to run it on, read from files or drawn at random."""
