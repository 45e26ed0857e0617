"""The artifact: its container, the contract between its code and the runtime, and the cache."""
