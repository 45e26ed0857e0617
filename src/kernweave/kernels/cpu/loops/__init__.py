"""Plain loop nests: maps, reductions, scans, scatters and sliding windows."""
