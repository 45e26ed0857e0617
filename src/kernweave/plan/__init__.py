"""Plans where every tensor lives, and lists the steps that make a program."""
