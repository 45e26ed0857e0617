"""What the commands do, apart from parsing options and printing."""
