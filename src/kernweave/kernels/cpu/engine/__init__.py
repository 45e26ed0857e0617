"""What products and attention share when they run on a matrix engine."""
