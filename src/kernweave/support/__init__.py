"""Small helpers that every stage uses: errors, limits, opening files and reading JSON."""
