"""Planning: where every tensor lives, and the list of steps that makes a program."""
