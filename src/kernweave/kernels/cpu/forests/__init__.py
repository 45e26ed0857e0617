"""The two ways to find the leaves that rows reach in a forest."""
