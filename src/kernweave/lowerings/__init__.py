"""Operators built from the primitive ops. The frontends share them."""
