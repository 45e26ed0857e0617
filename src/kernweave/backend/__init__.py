"""The CPU back end: the loop IR to object code, through LLVM."""
