"""Commands for those who work on Kernweave itself."""
