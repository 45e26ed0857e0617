"""`python -m kernweave`."""

from kernweave.cli import main

if __name__ == "__main__":
    main()
