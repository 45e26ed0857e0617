"""What compiled code and the runtime agree on: sizes, signatures, the ABI and the container."""
